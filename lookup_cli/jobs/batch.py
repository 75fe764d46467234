"""Many requests, several at a time, and the file of their answers, from which a run resumes."""

import contextlib
import fcntl
import hashlib
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from cache_formats.support.errors import InputError, blaming
from cache_formats.support.files import replacing
from lookup_cli.base.threads import uninterrupted
from lookup_cli.corpus.logs.records import Record
from lookup_cli.corpus.logs.shapes import ShapeReader, without_last_answers
from lookup_cli.engine.generation import Notify
from lookup_cli.engine.request import Prompt, Request
from lookup_cli.engine.session import Session, check_against_plain
from lookup_cli.jobs.prompts import Framing
from lookup_cli.jobs.settings import SILENT, Progress
from lookup_cli.llama.model_changes import ModelChanges
from lookup_cli.llama.shards import weights_size
from lookup_cli.protocol.host import Host
from lookup_cli.protocol.records import Asked, read_record, with_usual_names

Result = dict[str, Any]

_MAX_HELD = 256  # Finished results that wait behind a long answer.
_SAVE_SECONDS = 60


class Task(NamedTuple):
    id: int | str
    record: Record | InputError


def tasks_of(records: Iterable[Record | InputError]) -> Iterator[Task]:
    """If the file cannot be read any further, that is the last task."""
    number = 0
    try:
        for number, record in enumerate(records, 1):
            given = [] if isinstance(record, InputError) else _ids_in(with_usual_names(record))
            yield Task(given[0] if given else number, record)
    except InputError as error:
        yield Task(number + 1, error)


def _ids_in(record: Record) -> list[int | str]:
    given = (value for value in map(record.get, ("id", "custom_id")) if value not in (None, ""))
    return [value if isinstance(value, int | str) else str(value) for value in given]


@dataclass(eq=False)
class _Entry:
    task: Task
    outcome: Asked | InputError

    @property
    def is_done(self) -> bool:
        outcome = self.outcome
        return isinstance(outcome, InputError) or all(g.is_done for g in outcome.reply.generations)


class Batch:
    """A record that is bad, or whose answer fails, gives an `error`, and the rest go on."""

    def __init__(
        self,
        session: Session,
        shapes: ShapeReader,
        defaults: Request,
        parallel: int | None = None,
        framing: Framing | None = None,
        check: bool = False,
    ) -> None:
        self.session, self.defaults, self.framing = session, defaults, framing or Framing()
        self._shapes, self._check = shapes, check
        self._parallel = parallel or session.model.engine.max_parallel
        self._host = Host(session.model, defaults, session.model.gguf.name)
        self._window: list[_Entry] = []  # Those that have begun, and were not yet yielded.

    def run(
        self, tasks: Iterable[Task], progress: Progress = SILENT, *, in_order: bool = True
    ) -> Iterator[tuple[Task, Result]]:
        self.session.model.reserve_parallel(self._parallel)
        window, running, upcoming = self._window, list[_Entry](), iter(tasks)
        saved, one_has_ended = time.monotonic(), threading.Event()
        try:
            while True:
                one_has_ended.clear()
                num_before, running = len(running), [it for it in running if not it.is_done]
                progress.advance(num_before - len(running))
                if done := [it for it in window[: 1 if in_order else None] if it not in running]:
                    result = self._result(done[0], checks=self._check)
                    window.remove(done[0])
                    yield done[0].task, result
                elif (
                    len(running) < self._parallel
                    and len(window) < self._parallel + _MAX_HELD
                    and (task := next(upcoming, None))
                ):
                    window.append(_Entry(task, self._start(task.record, one_has_ended.set)))
                    running.append(window[-1])
                elif running:
                    one_has_ended.wait()
                else:
                    return
                if time.monotonic() > saved + _SAVE_SECONDS:
                    self.session.save()
                    saved = time.monotonic()
        finally:
            for entry in [entry for entry in window if not entry.is_done]:
                window.remove(entry)
                _abort(entry.outcome)

    def left_over(self) -> Iterator[tuple[Task, Result]]:
        """After an interrupt, yield the finished answers that `run` has not."""
        for entry in [entry for entry in self._window if entry.is_done]:
            yield entry.task, self._result(entry, checks=False)

    def _start(self, record: Record | InputError, on_end: Notify) -> Asked | InputError:
        if isinstance(record, InputError):
            return record
        asked: Asked | None = None
        try:
            asked = self._read(record)
            for generation in asked.reply.generations:
                generation.start(on_end)
        except InputError as error:
            _abort(asked or error)
            return error
        return asked

    def _read(self, record: Record) -> Asked:
        framing = self.framing

        def as_prompt(prompt: Prompt, is_message: bool) -> Prompt:
            """A chat gets the rest of the framing later, whichever API it comes in."""
            if not isinstance(prompt, bytes) or (framing.is_raw and not is_message):
                return prompt
            return [{"role": "user", "content": prompt.decode(errors="replace")}]

        def framed(request: Request) -> Request:
            if isinstance(prompt := request.prompt, list) and asked.is_log:
                prompt = without_last_answers(prompt)
            return replace(request, prompt=framing.around(prompt, has_tools=bool(request.tools)))

        asked = read_record(record, self._shapes, self._host, as_prompt)
        asked.reply.begin(list(map(self.session.generate, asked.reply.requests(framed))))
        return asked

    def _result(self, entry: _Entry, *, checks: bool) -> Result:
        task, outcome = entry.task, entry.outcome
        try:
            if isinstance(outcome, InputError):
                raise outcome
            reply = outcome.reply
            response = {"response": reply.whole()} if outcome.wants_response else {}
            answer = reply.generations[0].finish()
        except InputError as error:
            where = task.record.where if isinstance(task.record, Record) else ""
            return {
                "id": task.id,
                "error": f"{where}: " * (not str(error).startswith(where)) + str(error),
            }
        result = {"id": task.id, **answer.as_json(), **reply.body.caveats, **response}
        if checks:
            request = reply.generations[0].request
            result["check"] = check_against_plain(self.session.model, request, answer.tokens)
        return result


def _abort(outcome: Asked | InputError) -> None:
    for generation in outcome.reply.generations if isinstance(outcome, Asked) else ():
        generation.abort()


_ADVICE = "give another name, or delete it"


def settings_digest(batch: Batch) -> str:
    """It stands for all that decides an answer, beside the record."""
    model = batch.session.model
    weights = model.gguf.name, weights_size(model.gguf.path), model.forms.source.text
    changes = [getattr(model.engine, name) for name in ModelChanges.settings()]
    return _digest([weights, changes, batch.framing, batch.defaults.fingerprint]).hex()[:16]


class BatchOutput:
    def __init__(self, path: Path, *, private: bool) -> None:
        """The file stays locked until `close`."""
        self._path, self._mode = path, 0o600 if private else 0o666
        self._file = self._opened()
        self._answered: Counter[bytes] = Counter()
        self._settings = ""

    def resume(
        self, tasks: Callable[[], Iterable[Task]], settings: str, on_kept: Callable[[Result], None]
    ) -> Iterator[Task]:
        """Check the file against the tasks, and return those that it lacks.

        A failed request's line goes, since that is tried again. So does one that a kill has torn.
        """
        self._settings, is_clean, has_settings = settings, True, True
        for line, result in self._lines():
            is_clean &= result is not None and line.endswith(b"\n")
            if result is not None:
                self._answered[_digest([result["id"], result["request"]])] += 1
                has_settings &= result["settings"] == settings
                on_kept(result)
        if self._answered:
            foreign = self._answered.copy()
            foreign.subtract(key for key in map(_key_of, tasks()) if key in foreign)
            if count := (+foreign).total():
                cause = f"{count:,} of its answers are to other records than these"
                raise InputError(f"-o {self._path}: {cause}; {_ADVICE}")
        if not has_settings:
            cause = "was made with another model, or other flags for the answers"
            raise InputError(f"-o {self._path}: {cause}; use those, or {_ADVICE}")
        if not is_clean:
            self._keep_only_answers()
        return filter(self._is_missing, tasks())

    def add(self, task: Task, result: Result) -> None:
        request = task.record.fields if isinstance(task.record, Record) else None
        line = json.dumps({**result, "request": request, "settings": self._settings})
        with uninterrupted(), blaming(self._path, "write"):
            self._file.write(f"{line}\n".encode())
            self._file.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `add` has reported it.
            self._file.close()

    def _is_missing(self, task: Task) -> bool:
        if not self._answered or not self._answered[key := _key_of(task)]:
            return True
        self._answered[key] -= 1
        return False

    def _lines(self) -> Iterator[tuple[bytes, Result | None]]:
        """Yield each line, with its result if that is an answer."""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            try:
                result = json.loads(line)
            except (ValueError, RecursionError):
                is_torn = not line.endswith(b"\n") and b'{"id": '.startswith(line[:7])
                result = {"error": ""} if is_torn or not line.strip() else None
            else:
                is_ours = isinstance(result, dict) and result.keys() >= {
                    "id",
                    "request",
                    "settings",
                }
                result = result if is_ours else None
            if result is None:
                cause = f"line {number} is not one that `--batch -o` writes, so it is left alone"
                raise InputError(f"-o {self._path}: {cause}; {_ADVICE}")
            yield line, None if "error" in result else result

    def _keep_only_answers(self) -> None:
        with replacing(self._path) as file:
            file.writelines(line.rstrip() + b"\n" for line, result in self._lines() if result)
        old, self._file = self._file, self._opened()
        old.close()

    def _opened(self) -> BinaryIO:
        with blaming(self._path, "write"):
            file = open(  # noqa: SIM115
                self._path, "a+b", opener=lambda name, flags: os.open(name, flags, self._mode)
            )
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise InputError(f"-o {self._path}: another batch is writing to it") from None
        return file


def _key_of(task: Task) -> bytes:
    return _digest([task.id, task.record.fields if isinstance(task.record, Record) else None])


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).digest()
