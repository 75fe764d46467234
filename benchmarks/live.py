"""`auto` live, on rewriting and on Spec-Bench's six kinds, each prompt with no history.

Output is the same under every drafter, so the fixed draft lengths replay each answer. That gives
exactly their live steps, priced by the measured cost curve, with their own time taken as nothing.
"""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from harness import arguments, model_path, print_machine, print_markdown

from cache_formats.tables import Tokens
from lookup_cli.decoding.replay import Recording, replay, replay_limits
from lookup_cli.drafting.knowledge import Knowledge
from lookup_cli.drafting.settings import Speculation, make_drafter
from lookup_cli.engine.draft_files import DraftFiles
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.jobs.bench import Bench
from lookup_cli.jobs.progress import SILENT
from lookup_cli.llama.settings import Engine, Sampling

KINDS = ("conversation", "translation", "summarization", "qa", "math_reasoning", "rag")
PER_KIND = 8
REQUEST = Request(max_tokens=128, sampling=Sampling(temperature=0))
FIXED = [
    Speculation(spec_type=name, draft_n_max=length)
    for name, length in itertools.product(
        ("ngram-cache", "prompt-lookup"), (1, 2, 3, 5, 7, 11, 15, 23, 31)
    )
]


def prompt_sets(folder: Path) -> dict[str, list[str]]:
    by_kind: dict[str, list[str]] = {kind: [] for kind in KINDS}
    for record in map(json.loads, (folder / "spec_bench.jsonl").read_text().splitlines()):
        # Spec-Bench's conversations go by MT-Bench's own eight categories.
        by_kind.get(record["category"], by_kind["conversation"]).append(record["turns"][0])
    rewrites = [
        json.loads(line)["prompt"] for line in (folder / "rewrite.jsonl").read_text().splitlines()
    ]
    return {
        "rewrite": rewrites,
        **{kind: texts[:: len(texts) // PER_KIND] for kind, texts in by_kind.items()},
    }


def best_fixed(model: LoadedModel, prompts: list[Tokens], answers: list[list[int]]) -> str:
    speedups = np.zeros((len(prompts), len(FIXED)))
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        cost = model.cost_curve().relative(len(prompt) + len(answer) // 2)
        for column, choice in enumerate(FIXED):
            request = Recording(prompt, np.array(answer, np.int32))
            figures = replay(make_drafter(choice, Knowledge()), [request], replay_limits(cost))
            speedups[row, column] = len(answer) / sum(
                cost[k] * n for k, n in figures.steps_by_sent.items()
            )
    medians = np.median(speedups, axis=0)
    best = FIXED[medians.argmax()]
    return f"{medians.max():.3f} (`{best.spec_type}`, {best.max_length})"


def wall(row: dict[str, Any]) -> str:
    return f"{row['speedup']:.2f} ({row['speedup_min']:.2f}–{row['speedup_max']:.2f})"


def main() -> None:
    parser = arguments(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--sets", nargs="+", default=["rewrite", *KINDS])
    parser.add_argument(
        "--draft-model", type=model_path, help="also time auto with it, on Spec-Bench"
    )
    parser.add_argument("--limit", type=int, help="prompts of each kind")
    options = parser.parse_args()
    print_machine()
    model, sets = LoadedModel(options.model, Engine()), prompt_sets(options.prompts)

    def rows() -> Any:
        for name in options.sets:
            prompts = [
                model.template.encode([{"role": "user", "content": text}])
                for text in sets[name][: options.limit]
            ]
            contenders = {"auto": Speculation()}
            if options.draft_model and name in KINDS:
                contenders["helped"] = Speculation(draft_model=str(options.draft_model))
            result = Bench(model, DraftFiles(), REQUEST).run(prompts, contenders, False, SILENT)
            control, auto, *helped = result["results"]
            yield [
                name,
                f"**{auto['modelled_speedup']:.3f}**",
                wall(auto),
                wall(control),
                best_fixed(model, prompts, result["plain_tokens"]),
                "".join(f"{row['modelled_speedup']:.3f}; {wall(row)}" for row in helped),
                f"{auto['draft_share']:.1%}",
                f"{min(row['n_identical'] for row in result['results'])} of {len(prompts)}",
                len(result["looping"]),
            ]

    header = ["prompts", "`auto`, by the curve", "by wall time", "control", "best fixed length"]
    print_markdown([*header, "with `-md`", "own time", "identical", "loop"], rows())


if __name__ == "__main__":
    main()
