"""Serving a model that embeds or reranks. Requests take turns, a text at a time."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from lookup_cli.llama.encoder import Vectors
from lookup_cli.protocol.embeddings import EmbeddingHost, EncodedBody, Passage, Result
from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.reply import Json
from lookup_cli.server.http import json_response, off_loop, while_connected
from lookup_cli.server.metrics import Metrics
from lookup_cli.server.running import GRACE_SECONDS, Lifecycle


class EmbeddingService(Lifecycle):
    def __init__(self, host: EmbeddingHost, max_requests: int) -> None:
        self._host, self.model, self.name = host, host.model, host.name
        self._max_requests, self._num_requests, self._is_stopping = max_requests, 0, False
        self._passes = ThreadPoolExecutor(1)  # OpenMP keeps a team for each thread that runs one.
        self.metrics = Metrics(lambda: self._num_requests, lambda: 0)
        self._run(Passage(np.zeros(2, np.int32), 1))  # A model that cannot run is refused now.

    async def respond(self, request: Request, body: EncodedBody) -> Response:
        is_unwanted = threading.Event()
        with self._place():
            try:
                work = off_loop(lambda: self._response(body, is_unwanted))
                return await while_connected(request.receive, work)
            finally:
                is_unwanted.set()

    async def respond_by(
        self, query: Callable[[EmbeddingHost, Any], Json], _: Request, body: Any
    ) -> Response:
        with self._place():
            return await off_loop(lambda: json_response(query(self._host, body) | body.caveats))

    def begin_to_stop(self) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, setattr, self, "_is_stopping", True)

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        if self._num_requests >= self._max_requests:
            cause = f"the queue is full, with {self._num_requests} requests"
            raise ApiError(cause, 429, code="queue_full")
        self._num_requests += 1
        try:
            yield
        finally:
            self._num_requests -= 1

    def _response(self, body: EncodedBody, is_unwanted: threading.Event) -> Response:
        passages, vectors, started = body.passages(self._host), [], time.perf_counter()
        for passage in passages:
            if is_unwanted.is_set() or self._is_stopping:
                raise ApiError("the server is shutting down", 503)
            vectors.append(self._run(passage))
        seconds = time.perf_counter() - started
        result = Result(vectors, sum(len(passage.tokens) for passage in passages), seconds)
        self.metrics.count_embedded(result.num_tokens, seconds)
        # This writes floats far faster than `json`, and other threads get a turn at each array.
        content = to_json(body.response(self._host, result), fallback=lambda array: array.tolist())
        return Response(content, media_type="application/json")

    def _run(self, passage: Passage) -> Vectors:
        return self._passes.submit(self.model.run, *passage).result()
