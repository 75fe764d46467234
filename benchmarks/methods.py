"""Every method side by side, live: `lookup bench` on a few rewrites and a few questions."""

import json
import tempfile
from pathlib import Path
from typing import Any

from harness import SMALL_MODEL, arguments, model_path, ours, print_markdown
from live import prompt_sets

NUM_PROMPTS = 2
CONFIGS = {
    "draft tree (4, 4, 16)": {"draftingTopK": 4, "draftingStep": 4, "verifySize": 16},
}


def wall(row: dict[str, Any]) -> str:
    return f"{row['speedup']:.2f} ({row['speedup_min']:.2f}–{row['speedup_max']:.2f})"


def main() -> None:
    parser = arguments(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--draft-model", type=model_path, default=SMALL_MODEL)
    options = parser.parse_args()
    flags = ["-m", options.model, "-md", options.draft_model, "-n", 80, "--limit", NUM_PROMPTS]
    flags += ["--spec-type", "auto,ngram-cache,prompt-lookup,draft-model,lookahead"]
    flags += [
        word for config in CONFIGS.values() for word in ("--speculative-config", json.dumps(config))
    ]
    sets, results = prompt_sets(options.prompts), []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("rewrite", "conversation"):
            path = Path(folder, "prompts.jsonl")
            path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in sets[name]))
            results.append(ours("bench", "-f", path, *flags).json["results"])
    titles = {f"config {number}": title for number, title in enumerate(CONFIGS, 1)}
    rows = (
        [
            titles.get(pair[0]["name"], pair[0]["name"]),
            *(cell for row in pair for cell in (wall(row), f"{row['tokens_per_step']:.2f}")),
            f"{sum(row['n_identical'] for row in pair)} of {2 * NUM_PROMPTS}",
        ]
        for pair in zip(*results, strict=True)
    )
    print_markdown(
        ["method", "rewriting code", "tokens a step", "conversation", "tokens a step", "identical"],
        rows,
    )


if __name__ == "__main__":
    main()
