"""`lookup bench` on rewriting and on Spec-Bench's six kinds, each prompt with no history."""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import arguments, ours, print_machine, print_markdown

KINDS = ("conversation", "translation", "summarization", "qa", "math_reasoning", "rag")
PER_KIND = 8


def prompt_sets(folder: Path) -> dict[str, list[str]]:
    by_kind: dict[str, list[str]] = {kind: [] for kind in KINDS}
    for line in (folder / "spec_bench.jsonl").read_text().splitlines():
        # Spec-Bench's conversations go by MT-Bench's own eight categories.
        by_kind.get(json.loads(line)["category"], by_kind["conversation"]).append(line)
    spaced = {kind: lines[:: len(lines) // PER_KIND] for kind, lines in by_kind.items()}
    return {"rewrite": (folder / "rewrite.jsonl").read_text().splitlines(), **spaced}


def cell(row: dict[str, Any]) -> str:
    wall = f"{row['speedup']:.2f} ({row['speedup_min']:.2f}–{row['speedup_max']:.2f})"
    return f"**{row['modelled_speedup']:.3f}**; {wall}" if row["modelled_speedup"] else wall


def main() -> None:
    parser = arguments(
        __doc__ + " Other flags go to `lookup bench`.", "HuggingFaceTB/SmolLM2-360M-Instruct"
    )
    parser.allow_abbrev = False
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--sets", nargs="+", default=["rewrite", *KINDS])
    options, flags = parser.parse_known_args()
    print_machine()
    sets, table = prompt_sets(options.prompts), []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.sets:
            path = Path(folder, "prompts.jsonl")
            path.write_text("\n".join(sets[name]))
            result = ours("bench", "-m", options.model, "-f", path, *flags).json
            print(json.dumps({name: result}), file=sys.stderr, flush=True)
            rows = result["results"]
            own = [row for row in rows if row["draft_share"] is not None]
            identical = f"{min(row['n_identical'] for row in own)} of {result['n_prompts']}"
            share = statistics.mean(row["draft_share"] for row in own[1:2])
            table.append(
                [name, *map(cell, rows), identical, len(result["looping"]), f"{share:.1%}"]
            )
    names = [row["name"] for row in rows]
    print_markdown(["prompts", *names, "identical", "loop", f"{names[1]}'s own time"], table)


if __name__ == "__main__":
    main()
