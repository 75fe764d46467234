"""A model's process behind a router, and the one socket that joins the two.

That socket has no name and no port, so no other process can reach it. The router first sends a line
of JSON, and gets one back once the model is loaded. From then on it passes a connection for each
request, which the model's process confirms with one byte. The socket's end, which also comes when
the router is killed, tells the model's process to save and exit.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from lookup_cli.base.threads import Terminated
from lookup_cli.server.listening import ROUTER_VARIABLE, STOP_SECONDS


class Charge(NamedTuple):
    """What a model's process must know, beside its flags."""

    name: str
    keys: list[str]
    shares_caches: bool  # Whether other models are given the same -lcd and -lcs.
    is_routed: bool
    stop_seconds: float = STOP_SECONDS  # After which a router kills a process that it has stopped.


class Inlet:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        with self._socket.makefile("rb") as lines:
            if not (line := lines.readline()):  # The router has stopped this model already.
                raise Terminated
        self.charge = Charge(*json.loads(line))
        self._adopt: Callable[[socket.socket], object] = socket.socket.close
        threading.Thread(target=self._receive, name="inlet", daemon=True).start()

    @classmethod
    def of_this_process(cls) -> "Inlet | None":
        return cls(int(os.environ.pop(ROUTER_VARIABLE))) if ROUTER_VARIABLE in os.environ else None

    def open(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        loop = asyncio.get_running_loop()
        self._adopt = lambda connection: asyncio.run_coroutine_threadsafe(
            loop.connect_accepted_socket(protocol, connection), loop
        )

    def report(self, facts: dict[str, Any]) -> None:
        # If the router has gone, the other thread acts on that.
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(facts).encode() + b"\n")

    def _receive(self) -> None:
        with contextlib.suppress(OSError):
            while (received := socket.recv_fds(self._socket, 1, 1))[0]:
                for descriptor in received[1]:
                    self._take(socket.socket(fileno=descriptor))
        os.kill(os.getpid(), signal.SIGTERM)

    def _take(self, connection: socket.socket) -> None:
        try:
            connection.set_inheritable(False)
            connection.sendall(b".")
            self._adopt(connection)
        except (OSError, RuntimeError):  # The client has left, or the loop has closed.
            connection.close()
