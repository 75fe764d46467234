"""Live timing: each way to draft beside plain decoding, prompt by prompt."""

import contextlib
import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cache_formats.support.errors import InputError, UsageError
from cache_formats.tables import Tokens
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.logs.shapes import without_last_answers
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.jobs.prompts import Framing
from lookup_cli.jobs.settings import Progress
from lookup_cli.llama.binding_peer import BindingPeer, lacked_flags
from lookup_cli.spec.loop import ratio
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation

CONTROL, PEER = "plain (control)", "llama-cpp-python"
_PEER_DRAFT = 16  # It drafts past the last token, and fails if that passes the context.


class Timing(NamedTuple):
    tokens: list[int]
    num_steps: int
    seconds: float
    modelled_speedup: float | None = None
    own_share: float | None = None  # Of the time, how much drafting and learning took.


Contender = Callable[[Tokens], Timing]
Pair = tuple[Timing, Timing]  # A plain run, and the run beside it.


def read_prompts(corpus: Corpus, model: LoadedModel, *, chat: bool) -> Iterator[Tokens]:
    shapes = corpus.shapes(model.tokenizer.size)
    for record in corpus.requests():
        if isinstance(record, InputError):
            raise record
        exchange = shapes.request(record)
        said = (
            corpus.unescaped(exchange.prompt)
            if isinstance(exchange.prompt, bytes)
            else exchange.prompt
        )
        assert said is not None, "`request` has found one"
        said = without_last_answers(said) if isinstance(said, list) else said
        prompt = Framing(chat).around(said, has_tools=bool(exchange.tools))
        if isinstance(prompt, list):
            prompt = model.template.encode(prompt, exchange.tools, is_logged=True)
        elif isinstance(prompt, bytes):
            prompt = model.tokenizer.encode_whole(prompt)
        if not len(prompt):
            raise record.error("the prompt is empty")
        yield prompt


@dataclass(frozen=True)
class Bench:
    model: LoadedModel
    files: DraftFiles
    request: Request

    def run(
        self,
        prompts: Sequence[Tokens],
        speculations: dict[str, Speculation],
        with_peer: bool,
        progress: Progress,
    ) -> dict[str, Any]:
        if not prompts:
            raise InputError("-f: holds no prompts")
        longest = max(map(len, prompts))
        self.model.reserve(longest, self.request.max_tokens)
        if any(choice.spec_type != PLAIN.spec_type for choice in speculations.values()):
            self.model.measured_curve()
        contenders = {name: self._ours(choice) for name, choice in speculations.items()}
        bare = self.files.baseline_for(speculations)
        if bare:
            contenders[bare.name] = replace(self, files=DraftFiles())._ours(speculations[bare.of])
        if with_peer and (lacked := lacked_flags(self.request.sampling)):
            logging.getLogger("lookup").warning(
                f"{PEER} is left out: it is not run with {' or '.join(lacked)}."
            )
        elif with_peer:
            contenders[PEER] = self._peer(longest)
        plain = self._ours(PLAIN)
        pairs: dict[str, list[Pair]] = {name: [] for name in (CONTROL, *contenders)}
        progress.begin("Timing prompts", len(prompts), in_bytes=False)
        for number, prompt in enumerate(prompts):
            in_turn = list(contenders.items())[:: -1 if number % 2 else 1]
            for name, pair in _interleave(in_turn, plain, prompt):
                pairs[name].append(pair)
            progress.advance(1)
        self.model.costs.save()
        baselines = [baseline for baseline, _ in pairs[CONTROL]]
        rows = {name: _summary(name, timings) for name, timings in pairs.items()}
        return {
            "n_prompts": len(prompts),
            "plain_tokens_per_second": statistics.median(
                ratio(len(b.tokens), b.seconds) for b in baselines
            ),
            "looping": [number for number, b in enumerate(baselines, 1) if loops(b.tokens)],
            "plain_tokens": [baseline.tokens for baseline in baselines],
            "results": list(rows.values()),
            "brought": bare and bare.brought(rows, "speedup"),
        }

    def _ours(self, speculation: Speculation) -> Contender:
        def run(prompt: Tokens) -> Timing:
            if draft_runner := self.model.draft_model(speculation)[0]:
                self.model.core.call(draft_runner.forget)
            # A new session has no history, and one that is not saved changes no file.
            answer = (
                Session(self.model, speculation, self.files, saves=False)
                .generate(replace(self.request, prompt=prompt))
                .finish()
            )
            share = ratio(answer.figures.draft_seconds, answer.decode_seconds)
            return Timing(
                answer.tokens,
                answer.figures.num_steps,
                answer.decode_seconds,
                answer.estimated_speedup,
                share,
            )

        return run

    def _peer(self, longest: int) -> Contender:
        size = longest + self.request.max_tokens + _PEER_DRAFT
        peer = BindingPeer(self.model.gguf.path, self.model.engine, size, prompt_lookup=True)
        sampling = self.request.sampling.over(self.model.recommended).values
        return lambda prompt: Timing(*peer.generate(prompt, self.request.max_tokens, sampling))


def _interleave(
    contenders: list[tuple[str, Contender]], plain: Contender, prompt: Tokens
) -> Iterator[tuple[str, Pair]]:
    """Run A, plain, plain, B, C, plain, D, ..., so that each has a plain run right beside it."""
    for index, (name, contender) in enumerate(contenders):
        timing = contender(prompt)
        if index % 2 == 0:
            baseline = plain(prompt)
        yield name, (baseline, timing)
        if index == 0:
            first, baseline = baseline, plain(prompt)
            yield CONTROL, (first, baseline)


def loops(tokens: Sequence[int]) -> bool:
    """Whether an answer ends by going round: a stretch at least twice, over 32 tokens or more."""
    for period in range(1, len(tokens) // 2 + 1):
        span = max(32, 2 * period)
        if span <= len(tokens) and tokens[period - span :] == tokens[-span:-period]:
            return True
    return False


def _summary(name: str, pairs: list[Pair]) -> dict[str, Any]:
    # By tokens a second, since a run that is not identical can have another length.
    speedups = [
        ratio(len(t.tokens) * plain.seconds, len(plain.tokens) * t.seconds) for plain, t in pairs
    ]
    timings = [timing for _, timing in pairs]
    modelled = [t.modelled_speedup for t in timings if t.modelled_speedup is not None]
    shares = [t.own_share for t in timings if t.own_share is not None]
    straight = [s for s, (plain, _) in zip(speedups, pairs, strict=True) if not loops(plain.tokens)]
    return {
        "name": name,
        "speedup": statistics.median(speedups),
        "speedup_min": min(speedups),
        "speedup_max": max(speedups),
        "speedup_without_loops": statistics.median(straight) if straight else None,
        "modelled_speedup": statistics.median(modelled) if modelled else None,
        "tokens_per_step": ratio(
            sum(len(t.tokens) for t in timings), sum(t.num_steps for t in timings)
        ),
        "draft_share": statistics.mean(shares) if shares else None,
        "n_identical": sum(plain.tokens == timing.tokens for plain, timing in pairs),
        "speedups": speedups,
        "modelled_speedups": modelled,
    }


SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_ROUNDS = 5


def step_costs(model: LoadedModel, depth: int, progress: Progress) -> dict[str, Any]:
    if depth >= (size := model.context_size(depth, max(SIZES))):
        raise UsageError(
            f"-d {depth}: leaves no room in a context of {size}; lower it, or raise -c"
        )
    model.reserve(depth, max(SIZES))
    return model.core.call(lambda: _time_steps(model, depth, progress))


def _time_steps(model: LoadedModel, depth: int, progress: Progress) -> dict[str, Any]:
    model.kv.clear()
    context = model.kv.context
    sizes = [size for size in SIZES if size <= min(context.max_outputs, context.size - depth)]
    list(model.runner.time_steps([1]))  # The first step pages the weights in.
    progress.begin("Timing steps", _ROUNDS, in_bytes=False)
    with contextlib.closing(model.runner.time_steps(sizes * _ROUNDS, depth)) as timings:
        prompt_speed, rounds = ratio(depth, next(timings)), []
        for _ in range(_ROUNDS):
            rounds.append([next(timings) for _ in sizes])
            progress.advance(1)
    seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return {
        "n_depth": depth,
        "threads": context.threads[0],
        "prompt_tokens_per_second": prompt_speed,
        "steps": [
            {
                "size": size,
                "t_ms": 1e3 * taken,
                "cost": taken / seconds[0],
                "inexact": context.exactness.why_inexact(size),
            }
            for size, taken in zip(sizes, seconds, strict=True)
        ],
    }
