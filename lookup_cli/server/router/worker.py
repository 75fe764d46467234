"""A model's process, as the router sees it. `server/inlet.py` is the other end."""

import asyncio
import contextlib
import json
import logging
import re
import socket
import subprocess
from collections.abc import Callable
from typing import Any

from lookup_cli.base.threads import child_python
from lookup_cli.protocol.errors import ApiError
from lookup_cli.server.inlet import Charge
from lookup_cli.server.listening import ROUTER_VARIABLE
from lookup_cli.server.router.catalog import Offer

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_MAX_LINE = 16 << 20  # Of what a model's process writes to stderr.
_FOLDERS = re.compile(r"(?<![\w:/])(?:/[^/:]+)+/")
_log = logging.getLogger("lookup")


class Worker:
    def __init__(self, offer: Offer, charge: Charge, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the model has loaded, and when its process has ended."""
        self.offer, self._on_change = offer, on_change
        self.report: dict[str, Any] = {}  # It comes when the model has loaded.
        self.is_stopping = self.has_ended = self.has_failed = False
        self._has_loaded_or_ended, self._last_line = asyncio.Event(), ""
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._process: asyncio.subprocess.Process | None = None
        self.life = asyncio.ensure_future(self._live(theirs, charge))

    async def loaded(self) -> None:
        await self._has_loaded_or_ended.wait()
        if not self.report:
            cause = _FOLDERS.sub("", self._last_line)  # They are no client's business.
            raise ApiError(f"{self.offer.name} did not load: {cause}", 500)

    async def connect(self) -> Streams | None:
        """Return a new connection to the process, or None if it has ended."""
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        with contextlib.ExitStack() as failing, contextlib.suppress(OSError):
            failing.callback(writer.close)
            try:
                socket.send_fds(self._socket, [b"."], [theirs.fileno()])
            except BlockingIOError:
                cause = f"the queue for {self.offer.name} is full"
                raise ApiError(cause, 429, code="queue_full") from None
            finally:
                theirs.close()
            if await reader.read(1):
                failing.pop_all()
                return reader, writer
        return None

    def stop(self) -> None:
        """The process gives its requests a few seconds, saves, and exits."""
        if not (self.is_stopping or self.has_ended):
            self.is_stopping = True
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            asyncio.get_running_loop().call_later(self.offer.stop_seconds, self._kill)

    def _kill(self) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def _live(self, theirs: socket.socket, charge: Charge) -> None:
        try:
            with theirs:
                self._process = process = await self._spawn(theirs.fileno())
            await asyncio.gather(self._greet(charge), self._relay_log(process))
            self._note_end(await process.wait())
        except OSError as error:
            self._last_line, self.has_failed = f"no process could start: {error.strerror}", True
            _log.error(f"{self.offer.name}: {self._last_line}.")
        finally:
            self.has_ended = True
            self._socket.close()
            self._has_loaded_or_ended.set()
            self._on_change()

    async def _spawn(self, descriptor: int) -> asyncio.subprocess.Process:
        """In a session of its own it gets no Ctrl-C, and so stops only once."""
        command, environment = child_python("lookup_cli", "serve", *self.offer.flags)
        return await asyncio.create_subprocess_exec(
            *command,
            env=environment | {ROUTER_VARIABLE: str(descriptor)},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[descriptor],
            start_new_session=True,
            limit=_MAX_LINE,
        )

    async def _greet(self, charge: Charge) -> None:
        loop, received = asyncio.get_running_loop(), b""
        with contextlib.suppress(ConnectionError):
            await loop.sock_sendall(self._socket, json.dumps(charge).encode() + b"\n")
            while part := await loop.sock_recv(self._socket, 1 << 16):
                if (received := received + part).endswith(b"\n"):
                    self.report = json.loads(received)
                    self._has_loaded_or_ended.set()
                    return self._on_change()
        return None

    async def _relay_log(self, process: asyncio.subprocess.Process) -> None:
        assert process.stderr
        async for line in process.stderr:
            self._last_line = line.decode(errors="replace").rstrip().removeprefix("lookup: ")
            _log.info(f"{self.offer.name}: {self._last_line}")

    def _note_end(self, status: int) -> None:
        name = self.offer.name
        if self.is_stopping and not (status and self.report):
            _log.info(f"{name}: Unloaded.")
            return
        self.has_failed = True
        if status < 0:
            self._last_line = f"its process ended on signal {-status}"
            _log.error(f"{name}: Its process ended on signal {-status}.")
        elif self.report:
            _log.error(f"{name}: Its process ended with status {status}.")
