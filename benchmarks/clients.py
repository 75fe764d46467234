"""Starting a server on loopback, and timing a streamed answer from it."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import httpx

from benchmarks.harness import LOOKUP

OURS = (*LOOKUP, "serve")
CHAT = "/v1/chat/completions"


class Running(NamedTuple):
    process: subprocess.Popen[bytes]
    http: httpx.Client


class Streamed(NamedTuple):
    text: str
    usage: dict[str, Any]
    first_seconds: float
    seconds: float

    @property
    def num_tokens(self) -> int:
        return self.usage["completion_tokens"]


@contextlib.contextmanager
def running(*command: object) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryFile() as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as http,
        subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log) as own,
    ):
        try:
            while not _is_ready(http):
                if own.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read().decode(errors="replace")[-500:])
                time.sleep(0.1)
            yield Running(own, http)
        finally:
            own.kill()


def _is_ready(http: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False


def chat(text: str, **fields: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, **fields}


def stream(http: httpx.Client, body: dict[str, Any]) -> Streamed:
    started, first, text, usage = time.perf_counter(), 0.0, "", {}
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    with http.stream("POST", CHAT, json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                for delta in (choice["delta"] for choice in chunk["choices"]):
                    text += (delta.get("reasoning_content") or "") + (delta.get("content") or "")
                first = first or bool(text) * (time.perf_counter() - started)
                usage = chunk.get("usage") or usage
    return Streamed(text, usage, first, time.perf_counter() - started)
