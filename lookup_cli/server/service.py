"""All that the routes share: the session, the bound on its queue, and its metrics."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from lookup_cli.constraints.structure import Schema
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.core import EngineCore
from lookup_cli.engine.generation import Generation, Notify
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.host import Host

_TOTALS = {
    "prompt_tokens": "Tokens of prompts, the cached ones among them.",
    "cached_tokens": "Tokens of prompts that the KV cache had already.",
    "generated_tokens": "Tokens of answers.",
    "drafted_tokens": "Tokens that were drafted.",
    "accepted_tokens": "Drafted tokens that were right.",
    "steps": "Steps, for each answer that took part.",
    "prompt_seconds": "Time that answers spent on their prompts.",
    "generation_seconds": "Time that answers spent after their prompts.",
}


class Metrics:
    def __init__(self, core: EngineCore) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._totals = {
            name: Counter(f"lookup_{name}", text, registry=registry)
            for name, text in _TOTALS.items()
        }
        self._answers = Counter(
            "lookup_answers", "Answers, by how they ended.", ["reason"], registry=registry
        )
        self._responses = Counter(
            "lookup_responses", "Responses to requests for answers.", ["status"], registry=registry
        )
        running = Gauge("lookup_requests_running", "Answers under way.", registry=registry)
        running.set_function(lambda: core.num_running)
        waiting = Gauge("lookup_requests_waiting", "Answers in the queue.", registry=registry)
        waiting.set_function(lambda: core.num_waiting)

    def count_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def count_answer(self, answer: Answer, *, has_failed: bool) -> None:
        self._answers.labels("error" if has_failed else answer.stop_reason or "cancelled").inc()
        if not answer.n_evaluated:  # It never left the queue.
            return
        amounts = {
            "prompt_tokens": answer.n_prompt,
            "cached_tokens": answer.n_prompt - answer.n_evaluated,
            "generated_tokens": len(answer.tokens),
            "drafted_tokens": answer.figures.num_drafted,
            "accepted_tokens": answer.figures.num_accepted,
            "steps": answer.figures.num_steps,
            "prompt_seconds": answer.prompt_seconds,
            "generation_seconds": answer.decode_seconds,
        }
        for name, amount in amounts.items():
            self._totals[name].inc(amount)


PROGRESS_SECONDS = 5
_MAX_HOSTED = 16


class Service:
    def __init__(
        self,
        session: Session,
        defaults: Request,
        *,
        name: str,
        max_queue: int,
        on_answer: Callable[[Answer], None],
        tenants: Sequence[str | None] = (None,),
        reasoning_format: str = "auto",
    ) -> None:
        self.session, self.model, self.name = session, session.model, name
        self.defaults, self._on_answer = defaults, on_answer
        parallel = self.model.engine.max_parallel
        self._max_answers, self._num_preparing = parallel + max_queue, 0
        self._generations: list[Generation] = []
        self._has_warned, self._hosted_tools = False, set[str]()
        exactness = self.model.reserve_parallel(parallel)
        self.why_inexact = exactness.why_inexact(session.speculation.max_nodes + 1)
        self.hosts = {
            tenant: Host(
                self.model,
                replace(defaults, tenant=tenant, is_apart=True),
                name,
                self.why_inexact,
                reasoning_format,
            )
            for tenant in tenants
        }
        # Defaults that would fail every request are refused now.
        self.model.tokenized(replace(defaults, prompt=b"."))
        self.model.forms.structure_constraint(defaults.structure)
        session.warm_up()
        self.model.forms.structure_constraint(Schema({}, ""))  # The first one indexes the tokens.
        self.metrics = Metrics(self.model.core)
        self.started = int(time.time())

    @contextlib.contextmanager
    def places_for(self, num_answers: int) -> Iterator[list[Generation]]:
        """Hold places in the queue while a request is prepared. Only the event loop calls this.

        Generations that are added to the list keep their places until they end.
        """
        self._generations = [other for other in self._generations if not other.is_done]
        num_taken = self._num_preparing + len(self._generations)
        if num_taken and num_taken + num_answers > self._max_answers:
            raise ApiError(f"the queue is full, with {num_taken} answers", 429, code="queue_full")
        self._num_preparing += num_answers
        generations: list[Generation] = []
        try:
            yield generations
        finally:
            self._num_preparing -= num_answers
            self._generations += generations

    def start(self, requests: list[Request], notify: Notify, *, streams: bool) -> list[Generation]:
        """Add the requests to the engine. Call this off the event loop: it compiles grammars."""
        self._warn_of_unused(requests[0])
        generations = [self.session.generate(request) for request in requests]
        try:
            for generation in generations:
                generation.start(notify, streams=streams)
        except BaseException:
            for generation in generations:
                generation.abort()
            raise
        return generations

    def end(self, generation: Generation) -> None:
        generation.poll()  # The metrics count what the client never read, too.
        generation.abort()
        self.metrics.count_answer(generation.answer, has_failed=generation.has_failed)
        if generation.answer.stop_reason:
            self._on_answer(generation.answer)

    def warn_of_hosted(self, ignored_fields: Sequence[str]) -> None:
        """Agents do not show `ignored_fields`, so the log says it too, once."""
        for kind in (name.removeprefix("tools: ") for name in ignored_fields if "tools: " in name):
            # A request chooses these words, so only what looks like a tool's type is logged.
            is_new = kind not in self._hosted_tools and len(self._hosted_tools) < _MAX_HOSTED
            if is_new and re.fullmatch("[a-z_0-9]+", kind):
                self._hosted_tools.add(kind)
                logging.getLogger("lookup").warning(
                    f"The hosted tool {kind} is left out of requests."
                )

    def log_progress(self) -> None:
        """Write a line for each prompt that has been in its prefill for long."""
        for progress in filter(None, (generation.progress for generation in self._generations)):
            if progress.seconds >= PROGRESS_SECONDS and progress.num_done < progress.num_prompt:
                logging.getLogger("lookup").info(str(progress))

    def _warn_of_unused(self, request: Request) -> None:
        speculation = self.session.speculation
        if not (request.prediction is None or speculation.uses("reference") or self._has_warned):
            self._has_warned = True
            logging.getLogger("lookup").warning(
                f"--spec-type {speculation.spec_type} does not draft from a request's prediction."
            )
