"""What `bench` prints."""

from collections.abc import Mapping
from typing import Any

from lookup_cli.report.replays import print_brought
from lookup_cli.report.terminal import print_table, printable


def print_bench(result: Mapping[str, Any]) -> None:
    total = result["n_prompts"]
    speed, kernels = result["plain_tokens_per_second"], result["kernels"]
    print(f"{total} prompts. Plain ran at {speed:.1f} tokens/s. Kernels: {kernels}.\n")
    header = ("", "speed-up", "range", "by the cost curve", "tokens a step", "identical")
    rows = [
        (
            row["name"],
            _times(row["speedup"]),
            f"{row['speedup_min']:.2f}-{row['speedup_max']:.2f}",
            _times(row["modelled_speedup"]),
            f"{row['tokens_per_step']:.2f}",
            f"{row['n_identical']} of {total}",
        )
        for row in result["results"]
    ]
    print_table([header, *rows], "<>>>>>")
    print("\nSpeed-ups are medians. The control's range is this machine's noise.")
    if result["kernels"] != "llama" and any(
        row["name"] == "llama-cpp-python" for row in result["results"]
    ):
        print("llama-cpp-python runs llama.cpp's kernels, so its answers may differ from ours.")
    print_brought(result["brought"])
    if result["looping"]:
        numbers = ", ".join(map(str, result["looping"]))
        print(f"These answers loop, which inflates any drafter's speed-up: {numbers}.")
        if len(result["looping"]) < total:
            rest = (
                f"{row['name']} {_times(row['speedup_without_loops'])}" for row in result["results"]
            )
            print(f"Without them: {', '.join(rest)}.")


def print_curve(curve: Mapping[str, Any], kernels: str, packing: str | None) -> None:
    how = f" Packing: {packing}." if packing else ""
    print(f"Kernels: {kernels}.{how} Threads: {curve['threads']}.")
    if depth := curve["n_depth"]:
        print(
            f"A prompt of {depth} tokens ran at {curve['prompt_tokens_per_second']:.0f} tokens/s."
        )
    rows = [
        (s["size"], f"{s['t_ms']:.1f}", f"{s['cost']:.2f}", "no" if s["inexact"] else "yes")
        for s in curve["steps"]
    ]
    print()
    print_table([("tokens", "ms", "plain steps", "exact"), *rows], ">>>>")
    for cause in dict.fromkeys(step["inexact"] for step in curve["steps"] if step["inexact"]):
        print(f"\nNot exact: {printable(cause)}.")


def _times(speedup: float | None) -> str:
    return "" if speedup is None else f"{speedup:.2f}x"
