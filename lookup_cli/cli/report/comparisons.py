"""The tables and the plot of `stats` and `bench`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cache_formats.support.errors import UsageError
from cache_formats.support.files import replacing
from lookup_cli.cli.report.terminal import print_table, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BAR_WIDTH = 30
_LONGEST_ROW = 16


def print_replay(result: Mapping[str, Any], cost_name: str) -> None:
    """Print a replay's figures. The first lines keep llama.cpp's layout, for existing scripts."""
    per_token = result["t_draft_us_per_token"]
    print(f"n_draft      = {result['n_draft']}")
    print(f"n_predict    = {result['n_predict']}")
    print(f"n_drafted    = {result['n_drafted']}")
    print(f"t_draft_flat = {result['t_draft_flat_ms']:.2f} ms")
    print(
        f"t_draft      = {result['t_draft_ms']:.2f} ms, {per_token:.2f} us per token, "
        f"{1e6 / per_token if per_token else 0:.2f} tokens per second"
    )
    print(f"n_accept     = {result['n_accept']}")
    print(f"accept       = {result['accept']:.3f}%")
    print(f"n_steps      = {result['n_steps']}, {result['tokens_per_step']:.3f} tokens per step")
    print(f"speed-up     = {result['modelled_speedup']:.3f}x plain, modelled at {cost_name}")
    if result["sources"]:
        print()
        rows = [
            (
                name,
                f"{n['n_drafted']:,}",
                f"{n['n_accept']:,}",
                f"{n['n_accept'] / n['n_drafted']:.1%}",
            )
            for name, n in result["sources"].items()
        ]
        print_table([("source", "drafted", "accepted", "rate"), *rows], "<>>>")
        print()
        _print_histogram(result["accepted_lengths"])


def print_comparison(result: Mapping[str, Any], cost_name: str) -> None:
    print(f"{result['n_predict']:,} tokens, modelled at {cost_name}.\n")
    print_rows(result["compare"])
    print_brought(result["brought"])


def print_rows(results: Sequence[Mapping[str, Any]]) -> None:
    header = ("", "draft limit", "drafted", "accepted", "tokens a step", "speed-up")
    rows = [
        (
            row["name"],
            row["n_draft"],
            f"{row['n_drafted']:,}",
            f"{row['accept']:.1f}%" if row["n_drafted"] else "",
            f"{row['tokens_per_step']:.3f}",
            f"{row['modelled_speedup']:.3f}x",
        )
        for row in results
    ]
    print_table([header, *rows], "<>>>>>")


def print_brought(brought: Mapping[str, Any] | None) -> None:
    if brought:
        gain = brought["with"] / brought["without"] - 1 if brought["without"] else 0
        print(
            f"\n{' and '.join(brought['flags'])} changed the speed by {gain:+.0%}: "
            f"{printable(brought['name'])} "
            f"went from {brought['without']:.2f}x to {brought['with']:.2f}x."
        )


def _print_histogram(steps: list[int]) -> None:
    rows = [(str(length), count) for length, count in enumerate(steps[:_LONGEST_ROW])]
    if len(steps) > _LONGEST_ROW:
        rows.append((f"{_LONGEST_ROW}+", sum(steps[_LONGEST_ROW:])))
    most = max(count for _, count in rows)
    bars = [(name, f"{count:,}", "#" * -(-_BAR_WIDTH * count // most)) for name, count in rows]
    print_table([("accepted", "steps", ""), *bars], ">>")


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


Series = Mapping[str, Sequence[Mapping[str, Any]]]

_KINDS = (".png", ".svg", ".pdf")


def check_plot_name(path: Path) -> None:
    if path.suffix.lower() not in _KINDS:
        raise UsageError(f"--plot {path}: the name must end in one of {', '.join(_KINDS)}")


def plot_lengths(path: Path, series: Series, cost_name: str) -> None:
    with replacing(path) as file:
        draw_lengths(series, cost_name).savefig(file, format=path.suffix[1:].lower(), dpi=110)


def draw_lengths(series: Series, cost_name: str) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = {"accept": "accepted, % of drafted", "modelled_speedup": f"speed-up at {cost_name}"}
    ticks = sorted({result["n_draft"] for results in series.values() for result in results})
    for axes, (key, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, results in series.items():
            # With nothing drafted, the acceptance rate is undefined.
            values = [r[key] if r["n_drafted"] or key != "accept" else math.nan for r in results]
            lengths = [result["n_draft"] for result in results]
            axes.plot(lengths, values, "o-", label=name.replace("$", r"\$"))
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [str(length) for length in ticks])
        axes.set(xlabel="longest draft (--spec-draft-n-max)", title=title)
        axes.grid(alpha=0.3)
    axes.axhline(1, color="grey", linestyle="--", label="plain")
    axes.legend()
    return figure
