"""`--batch -o OUT`: a line for each answer as it ends, so that a later run does only the rest."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from lookup_base.atomic import check_writable, replacing
from lookup_base.errors import InputError, blaming
from lookup_base.signals import uninterrupted
from lookup_cli.corpus.records import Record
from lookup_cli.jobs.batch import Batch, Result, Task
from lookup_cli.llama.shards import weights_size

_ADVICE = "give another name, or delete it"


def settings_digest(batch: Batch) -> str:
    """It stands for all that decides an answer, beside the record."""
    model = batch.session.model
    weights = model.gguf.name, weights_size(model.gguf.path), model.forms.source.text
    return _digest([weights, batch.framing, batch.defaults.fingerprint]).hex()[:16]


class BatchOutput:
    def __init__(self, path: Path, *, private: bool) -> None:
        """The file stays locked until `close`."""
        check_writable(path)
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
