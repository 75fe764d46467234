"""Many requests, several at a time, with their results in order."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lookup_base.errors import InputError
from lookup_cli.corpus.log_shapes import ShapeReader
from lookup_cli.corpus.records import Record
from lookup_cli.engine.checking import check_against_plain
from lookup_cli.engine.generation import Generation, Notify
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.jobs.prompts import Framing, request_of

_MAX_HELD = 256  # Finished results that wait behind a long answer.
_SAVE_SECONDS = 60


class _Entry(NamedTuple):
    id: int | str
    where: str
    outcome: Generation | InputError

    @property
    def is_done(self) -> bool:
        return isinstance(self.outcome, InputError) or self.outcome.is_done


@dataclass(frozen=True)
class Batch:
    session: Session
    shapes: ShapeReader
    defaults: Request
    parallel: int
    framing: Framing = Framing()
    check: bool = False
    is_parallel_chosen: bool = False

    def run(self, records: Iterable[Record | InputError]) -> Iterator[dict[str, Any]]:
        """A record that is bad, or whose answer fails, gives an `error`, and the rest go on."""
        model, numbered = self.session.model, enumerate(_to_the_first_fault(records), 1)
        model.allow_parallel(self.parallel, is_chosen=self.is_parallel_chosen)
        window: deque[_Entry] = deque()
        running: list[_Entry] = []
        saved, one_has_ended = time.monotonic(), threading.Event()
        try:
            while True:
                one_has_ended.clear()
                running = [entry for entry in running if not entry.is_done]
                if window and window[0].is_done:
                    yield self._result(window.popleft())
                elif (
                    len(running) < self.parallel
                    and len(window) < self.parallel + _MAX_HELD
                    and (upcoming := next(numbered, None))
                ):
                    window.append(self._start(*upcoming, one_has_ended.set))
                    running.append(window[-1])
                elif running:
                    one_has_ended.wait()
                else:
                    return
                if time.monotonic() > saved + _SAVE_SECONDS:
                    self.session.save()
                    saved = time.monotonic()
        finally:
            for entry in window:
                if isinstance(entry.outcome, Generation):
                    entry.outcome.abort()

    def _start(self, number: int, record: Record | InputError, on_end: Notify) -> _Entry:
        if isinstance(record, InputError):
            return _Entry(number, "", record)
        given = (record.get(name) for name in ("id", "custom_id"))
        name = next((value for value in given if value not in (None, "")), number)
        name = name if isinstance(name, int | str) else str(name)
        try:
            exchange = self.shapes.request(record)
            request = request_of(exchange, self.defaults)
            framing = replace(self.framing, chat=self.framing.chat or exchange.is_a_message)
            assert exchange.prompt is not None, "`request` has found one"
            prompt = framing.around(exchange.prompt, has_tools=bool(request.tools))
            generation = self.session.generate(replace(request, prompt=prompt))
            generation.start(on_end)
            return _Entry(name, record.where, generation)
        except InputError as error:
            return _Entry(name, record.where, error)

    def _result(self, entry: _Entry) -> dict[str, Any]:
        try:
            if isinstance(entry.outcome, InputError):
                raise entry.outcome
            result = {"id": entry.id, **entry.outcome.finish().as_json()}
        except InputError as error:
            has_place = str(error).startswith(entry.where)
            return {"id": entry.id, "error": str(error) if has_place else f"{entry.where}: {error}"}
        if self.check:
            request = entry.outcome.request
            result["check"] = check_against_plain(self.session.model, request, result["tokens"])
        return result


def _to_the_first_fault(records: Iterable[Record | InputError]) -> Iterator[Record | InputError]:
    """If the file cannot be read any further, the answers under way still come."""
    try:
        yield from records
    except InputError as error:
        yield error
