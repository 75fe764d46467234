"""`auto` beside the best fixed draft length, by the steps taken and the measured cost curve.

Output is the same under every drafter, so each prompt runs live with `auto` alone. The fixed
drafters then replay that answer, which gives exactly their live steps. Their own time counts
as nothing, and `auto`'s as measured.
"""

import itertools
import json
import statistics
from pathlib import Path

import numpy as np
from harness import arguments, print_markdown
from live import prompt_sets

from lookup_cli.decoding.cost_curve import Doubles
from lookup_cli.decoding.figures import Figures
from lookup_cli.decoding.replay import Request, replay, replay_limits
from lookup_cli.drafting.catalog import make_drafter
from lookup_cli.drafting.knowledge import Knowledge
from lookup_cli.drafting.settings import Speculation
from lookup_cli.jobs.loaded_model import Ask, LoadedModel
from lookup_cli.jobs.session import Session
from lookup_cli.jobs.sources import Sources
from lookup_cli.model.settings import Engine, Sampling

FIXED = [
    Speculation(spec_type=name, draft_n_max=length)
    for name, length in itertools.product(
        ("ngram-cache", "prompt-lookup"), (1, 2, 3, 5, 7, 11, 15, 23, 31)
    )
]


def speedup(figures: Figures, cost: Doubles) -> float:
    return figures.num_predicted / sum(cost[sent] * n for sent, n in figures.steps_by_sent.items())


def main() -> None:
    parser = arguments(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    options = parser.parse_args()
    model, rows = LoadedModel(options.model, Engine()), []
    for name, lines in prompt_sets(options.prompts).items():
        mine, fixed = [], []
        for record in map(json.loads, lines):
            prompt = model.template.encode(
                [{"role": "user", "content": record.get("prompt") or record["turns"][0]}]
            )
            ask = Ask(max_tokens=128, sampling=Sampling(temperature=0))
            answer = Session(model, Speculation(), Sources()).generate(prompt, ask).finish()
            cost = model.cost_curve().relative(len(prompt) + len(answer.tokens) // 2)
            mine.append(
                speedup(answer.figures, cost)
                * (1 - answer.figures.draft_seconds / answer.decode_seconds)
            )
            request = Request(prompt, np.array(answer.tokens, np.int32))
            fixed.append(
                [
                    speedup(
                        replay(make_drafter(choice, Knowledge()), [request], replay_limits(cost)),
                        cost,
                    )
                    for choice in FIXED
                ]
            )
        medians = np.median(fixed, axis=0)
        best = FIXED[medians.argmax()]
        rows.append(
            [
                name,
                f"{statistics.median(mine):.3f}",
                f"{medians.max():.3f}",
                f"`{best.spec_type}`, {best.max_length}",
            ]
        )
    print_markdown(["prompts", "`auto`", "best fixed length", "which"], rows)


if __name__ == "__main__":
    main()
