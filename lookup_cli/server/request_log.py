"""`--log-requests`: a line of JSON for each answer, in a form that `stats` and `create` read."""

import json
import logging
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cache_formats.support.errors import InputError, blaming

if TYPE_CHECKING:
    from lookup_cli.engine.generation import Generation
    from lookup_cli.llama.tokenizer import Tokenizer

_OPENING = b'{"time": "'


def open_log(path: Path) -> int:
    """Return a descriptor that appends. Each line is one write, so several models can share it."""
    with blaming(path, "write the log of requests"):
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise InputError(f"--log-requests {path}: is not a regular file")
            if os.pread(descriptor, len(_OPENING), 0) not in (b"", _OPENING):
                raise InputError(f"--log-requests {path}: holds something else; give it a new name")
            if status.st_uid != os.geteuid():
                raise InputError(f"--log-requests {path}: is another user's, who could read it")
            os.fchmod(descriptor, 0o600)
        except BaseException:
            os.close(descriptor)
            raise
    return descriptor


class RequestLog:
    """It writes on a thread of its own, so that a slow disk holds up no answer."""

    def __init__(self, path: Path, name: str, tokenizer: "Tokenizer") -> None:
        self._path, self._name, self._tokenizer = path, name, tokenizer
        self._writer, self._has_failed = ThreadPoolExecutor(1), False
        os.close(open_log(path))

    def add(self, generation: "Generation") -> None:
        """A client that sends a salt wants its text kept apart, so that stays out."""
        if generation.request.cache_salt is None:
            self._writer.submit(self._write, generation, datetime.now(UTC))

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, generation: "Generation", time: datetime) -> None:
        """The file is opened each time, so that it can be rotated."""
        fields = {"time": time.isoformat(timespec="seconds"), **self._fields(generation)}
        line = json.dumps(fields, ensure_ascii=False, default=str).encode(errors="replace") + b"\n"
        try:
            with (
                open(open_log(self._path), "ab", buffering=0) as file,
                blaming(self._path, "write"),
            ):
                if (size := file.write(line)) < len(line):  # Half a line would spoil the next.
                    file.truncate(file.tell() - size)
                    raise InputError(f"{self._path}: cannot write: the disk is full")
            self._has_failed = False
        except InputError as error:
            if not self._has_failed:
                logging.getLogger("lookup").error(f"{error}. Requests are not logged meanwhile.")
            self._has_failed = True

    def _fields(self, generation: "Generation") -> dict[str, Any]:
        request, answer = generation.request, generation.answer
        asked: dict[str, Any] = {"messages": request.messages, "tools": request.offered_tools}
        if not request.is_whole_chat:
            tokens, opening = request.prompt_tokens, self._tokenizer.opening.tolist()
            has_opening = tokens[: len(opening)].tolist() == opening
            asked = {"prompt": self._tokenizer.decode(tokens[has_opening * len(opening) :])}
        return {
            "model": self._name,
            **{name: value for name, value in asked.items() if value},
            "completion": answer.text,
            "stop_reason": answer.stop_reason,
            "n_predict": len(answer.tokens),
            "n_steps": answer.figures.num_steps,
        }
