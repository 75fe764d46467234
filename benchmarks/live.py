"""`auto` live, on rewriting and on Spec-Bench's six kinds, each prompt with no history.

Output is the same under every drafter, so the fixed draft lengths replay each answer. That gives
exactly their live steps, priced by the measured cost curve, with their own time taken as nothing.
"""

import itertools
import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import arguments, model_path, print_machine, print_markdown, spread

from cache_formats.tables import Tokens
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.jobs.bench import loops
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.draft_files import DraftFiles
from lookup_cli.spec.replay import Recording, replay, replay_limits
from lookup_cli.spec.settings import PLAIN, Speculation, make_drafter
from lookup_cli.spec.sources import Knowledge

KINDS = ("conversation", "translation", "summarization", "qa", "math_reasoning", "rag")
PER_KIND = 8
MAX_TOKENS = 128
# Plain steps by a step's tokens, with AVX-512 VNNI and memory of 28 GB/s. Past 16, in proportion.
REFERENCE_COSTS = {1: 1.0, 2: 1.01, 4: 1.05, 8: 1.28, 16: 2.30, 64: 9.2}
FIXED = [
    Speculation(spec_type=name, draft_n_max=length)
    for name, length in itertools.product(
        ("ngram-cache", "prompt-lookup"), (1, 2, 3, 5, 7, 11, 15, 23, 31)
    )
]


class Trial(NamedTuple):
    prompt: Tokens
    plain: Answer
    drafted: list[Answer]


def prompt_sets(folder: Path, per_kind: int = PER_KIND) -> dict[str, list[str]]:
    by_kind: dict[str, list[str]] = {kind: [] for kind in KINDS}
    for record in map(json.loads, (folder / "spec_bench.jsonl").read_text().splitlines()):
        # Spec-Bench's conversations go by MT-Bench's own eight categories.
        by_kind.get(record["category"], by_kind["conversation"]).append(record["turns"][0])
    rewrites = [
        json.loads(line)["prompt"] for line in (folder / "rewrite.jsonl").read_text().splitlines()
    ]
    return {
        "rewrite": rewrites,
        **{kind: texts[:: len(texts) // per_kind] for kind, texts in by_kind.items()},
    }


def best_fixed(model: LoadedModel, trials: list[Trial]) -> str:
    speedups = np.zeros((len(trials), len(FIXED)))
    for row, (prompt, plain, _) in enumerate(trials):
        cost = model.cost_curve().relative(len(prompt) + len(plain.tokens) // 2)
        for column, choice in enumerate(FIXED):
            request = Recording(prompt, np.array(plain.tokens, np.int32))
            figures = replay(make_drafter(choice, Knowledge()), [request], replay_limits(cost))
            speedups[row, column] = len(plain.tokens) / sum(
                cost[k] * n for k, n in figures.steps_by_sent.items()
            )
    return f"{np.median(speedups, axis=0).max():.2f}"


def run_trial(
    model: LoadedModel, prompt: Tokens, request: Request, choices: list[Speculation], number: int
) -> Trial:
    """Plain decoding runs between the others, which change sides from prompt to prompt."""
    answers = {}
    for choice in [choices[0], PLAIN, *choices[1:]][:: -1 if number % 2 else 1]:
        if draft_runner := model.draft_model(choice):
            draft_runner.forget()  # Or it would not have to prefill the prompt.
        answers[choice] = (
            Session(model, choice, DraftFiles()).generate(replace(request, prompt=prompt)).finish()
        )
    return Trial(prompt, answers[PLAIN], [answers[choice] for choice in choices])


def speedup(plain: Answer, answer: Answer) -> float:
    return answer.tokens_per_second / plain.tokens_per_second


def at_reference_costs(plain: Answer, answer: Answer) -> float:
    sent = answer.figures.steps_by_sent
    costs = np.interp(np.add(list(sent), 1), list(REFERENCE_COSTS), list(REFERENCE_COSTS.values()))
    own = answer.figures.draft_seconds * plain.tokens_per_second
    return float(len(answer.tokens) / (costs @ list(sent.values()) + own))


def cells(model: LoadedModel, trials: list[Trial]) -> list[object]:
    straight = [trial for trial in trials if not loops(trial.plain.tokens)]
    columns = [[(t.plain, t.drafted[n]) for t in straight] for n in range(len(trials[0].drafted))]
    errors = [(a.estimated_speedup or 1) / speedup(p, a) - 1 for c in columns for p, a in c]
    own = statistics.mean(a.figures.draft_seconds / a.decode_seconds for _, a in columns[0])
    num_same = sum(all(a.tokens == t.plain.tokens for a in t.drafted) for t in trials)
    return [
        *(spread([speedup(*pair) for pair in column]) for column in columns),
        "; ".join(f"{statistics.median(at_reference_costs(*p) for p in c):.2f}" for c in columns),
        best_fixed(model, straight),
        f"{own:.1%}",
        f"{statistics.median(errors):+.0%} ({min(errors):+.0%} to {max(errors):+.0%})",
        f"{num_same} of {len(trials)}",
        len(trials) - len(straight),
    ]


def main() -> None:
    parser = arguments(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--sets", nargs="+", default=["rewrite", *KINDS])
    parser.add_argument("--draft-model", type=model_path, help="also time auto with it")
    parser.add_argument("--limit", type=int, default=PER_KIND, help="prompts of each kind")
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("--kernels", default="auto")
    options = parser.parse_args()
    print_machine()
    model = LoadedModel(options.model, Engine(kernels=options.kernels))
    sets, choices = prompt_sets(options.prompts), {"`auto`": Speculation()}
    if options.draft_model:
        choices["with `-md`"] = Speculation(draft_model=str(options.draft_model))
    for choice in choices.values():
        Session(model, choice, DraftFiles()).warm_up()

    def row(name: str) -> list[object]:
        trials = []
        for number, text in enumerate(sets[name][: options.limit]):
            prompt = model.template.encode([{"role": "user", "content": text}])
            sampling = Sampling(temperature=options.temp, seed=number)
            request = Request(max_tokens=MAX_TOKENS, sampling=sampling)
            trials.append(run_trial(model, prompt, request, list(choices.values()), number))
        return [name, *cells(model, trials)]

    rest = ["at reference costs", "best fixed length", "own time", "estimate", "identical", "loop"]
    print_markdown(["prompts", *choices, *rest], map(row, options.sets))
    seconds = model.cost_curve().seconds(400)
    costs = ", ".join(f"{seconds[size - 1] / seconds[0]:.2f}" for size in (2, 4, 8, 16))
    print(f"A plain step takes {1e3 * seconds[0]:.0f} ms. Steps of 2, 4, 8 and 16 cost {costs}.")


if __name__ == "__main__":
    main()
