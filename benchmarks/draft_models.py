"""What a draft model adds to `auto`, by wall time, each prompt with no history.

The main model reads each prompt once, before the sides take turns. The draft model's own prefill is
part of its side's time.
"""

import contextlib
import copy
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness import SMALL_MODEL, arguments, model_path, print_machine, print_markdown
from live import prompt_sets

from lookup_cli.engine.answer import Answer
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.costs.measuring import measure_curve
from lookup_cli.spec.draft_files import DraftFiles
from lookup_cli.spec.settings import PLAIN, Speculation

KINDS = ("maths", "conversation", "reasoning", "passages", "summaries", "rewriting")
LARGER = 3  # The modelled main model's steps take so many times as long.
PLAIN_TOKENS = 24


def prompts_of(folder: Path, count: int) -> dict[str, list[str]]:
    sets = prompt_sets(folder, count)
    records = map(json.loads, (folder / "spec_bench.jsonl").read_text().splitlines())
    puzzles = [r["turns"][0] for r in records if r["category"] in ("reasoning", "stem")]
    own = Path(__file__).with_name("requests.txt").read_text().splitlines()
    lists = (
        sets["math_reasoning"],
        own,
        puzzles,
        sets["rag"],
        sets["summarization"],
        sets["rewrite"],
    )
    return {kind: texts[:count] for kind, texts in zip(KINDS, lists, strict=True)}


class Side:
    def __init__(self, model: LoadedModel, choice: Speculation) -> None:
        self._model, self._choice = model, choice
        self._draft = model.draft_model(choice)
        Session(model, choice, DraftFiles()).warm_up()

    def start(self) -> None:
        """A new kind of prompts begins."""

    def answer(self, request: Request) -> Answer:
        if self._draft:
            self._model.core.call(self._draft.forget)
        return Session(self._model, self._choice, DraftFiles()).generate(request).finish()


class PlainSide(Side):
    """Its speed hardly changes within an answer, so it gives only the beginning."""

    def answer(self, request: Request) -> Answer:
        return super().answer(replace(request, max_tokens=PLAIN_TOKENS))


class BusySide(Side):
    """For each kind, it starts from costs that were measured beside two busy processes."""

    def __init__(self, model: LoadedModel, choice: Speculation) -> None:
        super().__init__(model, choice)
        assert self._draft
        self._costs, usual = self._draft.costs, self._draft.costs.pricing
        spinners = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(2)]
        try:
            self._busy = model.core.call(lambda: measure_curve(model.runner))
            model.core.call(self._costs.measure)
        finally:
            for spinner in spinners:
                spinner.kill()
        self._busy_pricing, self._costs.pricing = self._costs.pricing, usual
        self._busy_wait = self._costs._wait

    def start(self) -> None:
        self._own = copy.deepcopy((self._busy, self._busy_pricing, self._busy_wait))

    def answer(self, request: Request) -> Answer:
        with self._own_costs():
            return super().answer(request)

    @contextlib.contextmanager
    def _own_costs(self) -> Iterator[None]:
        stored, costs = self._model._curve, self._costs
        usual = stored.known, costs.pricing, costs._wait
        stored.known, costs.pricing, costs._wait = self._own
        costs.note(0.0)  # As if they had just been measured.
        yield
        self._own = stored.known, costs.pricing, costs._wait
        stored.known, costs.pricing, costs._wait = usual


def modelled_seconds(answer: Answer) -> float:
    own = answer.figures.draft_seconds
    return LARGER * (answer.decode_seconds - own) + own


def speed(answers: Sequence[Answer]) -> float:
    return sum(len(a.tokens) for a in answers) / sum(a.decode_seconds for a in answers)


def cell(bases: Sequence[Answer], others: Sequence[Answer]) -> str:
    """Speed over all answers, as a multiple of that of `bases`, and its range by prompt."""
    each = [speed([other]) / speed([base]) for base, other in zip(bases, others, strict=True)]
    return f"{speed(others) / speed(bases):.2f} ({min(each):.2f}–{max(each):.2f})"


def row_of(trials: list[list[Answer]]) -> list[object]:
    alone, helped, *others, plain = zip(*trials, strict=True)
    num_tokens = sum(len(answer.tokens) for answer in alone)
    steps = (sum(answer.figures.num_steps for answer in side) for side in (alone, helped))
    larger = sum(map(modelled_seconds, alone)) / sum(map(modelled_seconds, helped))
    num_same = sum(
        all(a.tokens == first.tokens for a in rest) and last.tokens == first.tokens[:PLAIN_TOKENS]
        for first, *rest, last in trials
    )
    return [
        f"{speed(alone):.1f}",
        *(cell(alone, side) for side in (helped, *others)),
        f"{speed(plain):.1f}",
        *(cell(plain, side) for side in (alone, helped)),
        " and ".join(f"{num_tokens / count:.2f}" for count in steps),
        f"{larger:.2f}",
        f"{num_same} of {len(trials)}",
    ]


def main() -> None:
    parser = arguments(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl and spec_bench.jsonl")
    parser.add_argument("--draft-model", type=model_path, default=SMALL_MODEL)
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    parser.add_argument("--limit", type=int, default=12, help="prompts of each kind")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temps", type=float, nargs="+", default=[0, 0.8])
    parser.add_argument("--chains", type=int, nargs="*", default=[], help="also time these lengths")
    parser.add_argument("--busy", action="store_true", help="also start from a busy spell's costs")
    parser.add_argument("--prompt-cache", help="a folder, so that another run need not prefill")
    options = parser.parse_args()
    print_machine()
    model = LoadedModel(options.model, Engine(prompt_cache=options.prompt_cache))
    helped, prompts = (
        Speculation(draft_model=str(options.draft_model)),
        prompts_of(options.prompts, options.limit),
    )
    sides = {"`auto`, tokens/s": Side(model, Speculation()), "with `-md`": Side(model, helped)}
    if options.busy:
        sides["from busy costs"] = BusySide(model, helped)
    for length in options.chains:
        chain = replace(helped, spec_type="draft-model", draft_n_max=length, draft_p_min=0.0)
        sides[f"a chain of {length}"] = Side(model, chain)
    sides["plain, tokens/s"] = PlainSide(model, PLAIN)

    def rows() -> Iterator[list[object]]:
        for kind in options.kinds:
            trials: dict[float, list[list[Answer]]] = {temp: [] for temp in options.temps}
            for side in sides.values():
                side.start()
            for number, text in enumerate(prompts[kind]):
                reasoning = (
                    ("on" if kind == "reasoning" else "off") if model.forms.can_reason else "auto"
                )
                request = Request(prompt=[{"role": "user", "content": text}], reasoning=reasoning)
                Session(model, PLAIN, DraftFiles()).generate(
                    replace(request, max_tokens=1)
                ).finish()
                for temp, found in trials.items():
                    sampling = Sampling(temperature=temp, seed=number)
                    request = replace(request, max_tokens=options.tokens, sampling=sampling)
                    order = -1 if number % 2 else 1
                    found.append(
                        [s.answer(request) for s in list(sides.values())[::order]][::order]
                    )
            yield from ([kind, temp, *row_of(found)] for temp, found in trials.items())

    rest = ["`auto`, times plain", "with `-md`"]
    rest += ["tokens a step, without and with", f"modelled, {LARGER}× as large", "identical"]
    print_markdown(["prompts", "temperature", *sides, *rest], rows())


if __name__ == "__main__":
    main()
