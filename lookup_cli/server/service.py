"""All that the routes share: the session, the bound on its queue, and its metrics."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from lookup_cli.constraints.structure import Schema
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.generation import Generation, Notify
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.host import Host
from lookup_cli.server.metrics import Metrics
from lookup_cli.server.request_log import RequestLog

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
        can_unload: bool = False,
        log: RequestLog | None = None,
    ) -> None:
        self.session, self.model, self.name = session, session.model, name
        self.defaults, self._on_answer, self.log = defaults, on_answer, log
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
                can_unload,
            )
            for tenant in tenants
        }
        # Defaults that would fail every request are refused now.
        self.model.tokenized(replace(defaults, prompt=b"."))
        self.model.forms.structure_constraint(defaults.structure)
        session.warm_up()
        self.model.forms.structure_constraint(Schema({}, ""))  # The first one indexes the tokens.
        core = self.model.core
        self.metrics = Metrics(lambda: core.num_running, lambda: core.num_waiting)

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
        if requests:  # Ollama's request to load a model has none.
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
            if self.log:
                self.log.add(generation)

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
