"""All that the routes share: the session, its queue, and its figures."""

import logging
import time
from collections.abc import Callable

from lookup_cli.constraints.structure import Schema
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.server.bodies import Body, TextBody
from lookup_cli.server.choices import ChatChoice, Choice, TextChoice
from lookup_cli.server.metrics import Metrics
from lookup_cli.server.orders import Order, order_of
from lookup_cli.server.pump import Pump

_NUM_KEPT = 16  # Finished texts, so that clients who take turns each find their prefix.


class Service:
    def __init__(
        self,
        session: Session,
        defaults: Request,
        *,
        name: str,
        parallel: int,
        max_queue: int,
        on_answer: Callable[[Answer], None],
    ) -> None:
        self.session, self.model, self.name = session, session.model, name
        self._defaults, self._on_answer = defaults, on_answer
        self._has_warned = False
        self.model.allow_parallel(parallel)
        self.model.scheduler.parallel, self.model.scheduler.least_kept = parallel, _NUM_KEPT
        session.warm_up()
        self.model.forms.structure_constraint(Schema({}, ""))  # The first one indexes the tokens.
        self.metrics = Metrics(self.model.scheduler)
        self.pump = Pump(self.model.scheduler, parallel + max_queue)
        self.started = int(time.time())

    def begin(self, body: Body) -> tuple[Order, list[Choice]]:
        """Tokenizing and compiling a schema take time, so this is not for the event loop."""
        order, tokenizer = order_of(body, self.model, self._defaults), self.model.tokenizer
        self._warn_of_unused(order.request)
        choices: list[Choice] = []
        try:
            for prompt, request in order.choices():
                sequence = self.session.submit(prompt, request)[1]
                given = len(choices), sequence, tokenizer, request.num_logprobs is not None
                if isinstance(body, TextBody):
                    text = body.prompt[len(choices) // body.n] if body.echo else ""
                    echo = text if isinstance(text, str) else tokenizer.decode(text)
                    choices.append(TextChoice(*given, echo=echo))
                else:
                    choices.append(ChatChoice(*given))
        except BaseException:
            self.end(choices)
            raise
        return order, choices

    def end(self, choices: list[Choice]) -> None:
        for choice in choices:
            choice.sequence.cancel()
            self.metrics.count_answer(choice.answer)
            if choice.answer.stop_reason:
                self._on_answer(choice.answer)

    def _warn_of_unused(self, request: Request) -> None:
        speculation = self.session.speculation
        if not (request.prediction is None or speculation.uses("reference") or self._has_warned):
            self._has_warned = True
            logging.getLogger("lookup").warning(
                f"--spec-type {speculation.spec_type} does not draft from a request's prediction."
            )
