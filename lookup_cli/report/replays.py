"""What `stats` prints."""

from collections.abc import Mapping
from typing import Any

from lookup_cli.report.terminal import print_table, printable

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
        for row in result["compare"]
    ]
    print_table([header, *rows], "<>>>>>")
    print_brought(result["brought"])
    print(f"\n{printable(result['advice'])}")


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
