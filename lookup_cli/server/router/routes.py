"""A router's routes. Those that need a model go to the process of the one that a request names."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from lookup_cli.protocol import ollama_models
from lookup_cli.protocol.errors import OLLAMA_PATH, ApiError
from lookup_cli.server.door import behind_the_door
from lookup_cli.server.guard import Access
from lookup_cli.server.http import (
    error_response,
    json_response,
    off_loop,
    parsed,
    release_frames,
    while_connected,
)
from lookup_cli.server.inlet import Charge
from lookup_cli.server.listing import Listed, Listing
from lookup_cli.server.router.catalog import Catalog, Offer
from lookup_cli.server.router.pool import Limits, Pool
from lookup_cli.server.router.relay import Relay
from lookup_cli.server.router.worker import Streams, Worker
from lookup_cli.server.running import Lifecycle

# The POST routes of `server/routes.py`, which cannot be imported without the engine.
_OPENAI = ("chat/completions", "completions", "responses", "responses/input_tokens", "embeddings")
RELAYED = (
    *(f"{prefix}/{it}" for prefix in ("/v1", "") for it in (*_OPENAI, "rerank", "reranking")),
    *("/v1/messages", "/v1/messages/count_tokens"),
    *("/completion", "/infill", "/embedding", "/tokenize", "/detokenize", "/apply-template"),
    *("/api/chat", "/api/generate", "/api/embed", "/api/embeddings"),
)


class Router(Listing, Lifecycle):
    def __init__(
        self, catalog: Catalog, limits: Limits, charge: Charge, *, autoloads: bool
    ) -> None:
        super().__init__()
        self._catalog, self._autoloads = catalog, autoloads
        self._charge, self._pool = charge, Pool(limits, self._start_worker)
        self._has_started, self._has_failed, self._last = asyncio.Event(), False, list[Worker]()

    def _start_worker(self, offer: Offer, on_change: Callable[[], None]) -> Worker:
        charge = self._charge._replace(name=offer.name, stop_seconds=offer.stop_seconds)
        return Worker(offer, charge, on_change)

    def app(self, access: Access) -> ASGIApp:
        routes = [
            *(Route(path, _Asgi(self._post), methods=["POST"]) for path in RELAYED),
            Route("/models/load", self._load, methods=["POST"]),
            Route("/models/unload", self._unload, methods=["POST"]),
            *self.routes(),
            Route("/props", self._props),
            Route("/metrics", _Asgi(self._metrics), methods=["GET"]),
            Route("/health", self._health),
        ]
        return behind_the_door(routes, access)

    async def start(self) -> bool:
        """A default model that does not load ends the server. Its process has named the cause."""
        for offer in (offer for offer in self._catalog.offers if offer.loads_at_start):
            try:
                await self._wait_for(offer)
            except ApiError:
                self._has_failed |= offer is self._catalog.fallback
        self._has_started.set()
        return not self._has_failed

    def tick(self) -> bool:
        self._pool.settle()
        return self._has_failed

    def begin_to_stop(self) -> None:
        self._last = self._pool.close()

    async def stop(self) -> None:
        await asyncio.gather(*(worker.life for worker in self._last))

    def close(self) -> int:
        return int(self._has_failed or any(worker.has_failed for worker in self._last))

    def models(self) -> list[Listed]:
        return list(map(self._listed, self._catalog.offers))

    def named(self, name: str, *, may_fall_back: bool) -> Listed:
        return self._listed(self._catalog.named(name, may_fall_back=may_fall_back))

    def _listed(self, offer: Offer) -> Listed:
        seat, report = self._pool.seats.get(offer.name), self._pool.reports.get(offer.name, {})
        expires = time.time() + self._pool.seconds_left(seat) if seat else math.inf
        status = self._pool.status(offer)
        return Listed(offer.name, offer.path, status, report.get("meta", {}), expires)

    async def _post(self, request: Request, send: Send) -> None:
        async with contextlib.AsyncExitStack() as lease:
            async with self.receiver.body_of(request) as content:
                name, keep_alive, is_empty = await off_loop(partial(_read, content))
                offer, path = self._catalog.named(name), request.scope["path"]
                is_ollamas = path.startswith(OLLAMA_PATH)
                idle_seconds = ollama_models.keep_seconds(keep_alive) if is_ollamas else None
                if is_empty and idle_seconds == 0 and "embed" not in path:
                    await self._pool.unload(offer)
                    response = json_response(ollama_models.unloaded(offer.name, path))
                    return await response(request.scope, request.receive, send)
                if self._pool.status(offer) == "unloaded":
                    self._check_may_load(offer)
                connecting = self._connect(offer, idle_seconds, lease)
                relay = Relay(
                    offer.name, await while_connected(request.receive, connecting), request
                )
                await relay.ask(content)
            return await while_connected(request.receive, relay.respond(send))

    def _check_may_load(self, offer: Offer) -> None:
        if not self._autoloads:
            raise ApiError(f"{offer.name} is not loaded; POST /models/load first")

    async def _connect(
        self, offer: Offer, idle_seconds: float | None, lease: contextlib.AsyncExitStack
    ) -> Streams:
        """The model stays loaded, and the connection open, for as long as `lease`."""
        for _ in range(2):  # The first process may have been killed a moment ago.
            async with contextlib.AsyncExitStack() as trial:
                worker = await trial.enter_async_context(self._pool.using(offer, idle_seconds))
                if streams := await worker.connect():
                    trial.callback(streams[1].close)
                    lease.push_async_exit(trial.pop_all())
                    return streams
                worker.stop()
        raise ApiError(f"the process of {offer.name} takes no requests", 502)

    async def _wait_for(self, offer: Offer) -> None:
        async with self._pool.using(offer):
            pass

    async def _load(self, request: Request) -> Response:
        offer = self._catalog.named(await self.name_in(request))
        await while_connected(request.receive, self._wait_for(offer))
        return json_response({"success": True})

    async def _unload(self, request: Request) -> Response:
        await self._pool.unload(self._catalog.named(await self.name_in(request)))
        return json_response({"success": True})

    async def _props(self, request: Request) -> Response:
        """They are kept from the last load, so that asking wakes no model."""
        if not ((name := request.query_params.get("model")) or self._catalog.fallback):
            build = f"lookup {version('lookup-cli')}"
            return json_response({"role": "router", "build_info": build})
        offer = self._catalog.named(name)
        if offer.name not in self._pool.reports:
            self._check_may_load(offer)
            await self._wait_for(offer)
        is_sleeping = self._pool.status(offer) != "loaded"
        return json_response(self._pool.reports[offer.name]["props"] | {"is_sleeping": is_sleeping})

    async def _metrics(self, request: Request, send: Send) -> None:
        """A scrape does not count as use. A model that is not loaded has no figures."""
        offer = self._catalog.named(request.query_params.get("model"))
        is_loaded = self._pool.status(offer) == "loaded"
        if not (streams := is_loaded and await self._pool.seats[offer.name].worker.connect()):
            return await Response(media_type="text/plain")(request.scope, request.receive, send)
        with contextlib.closing(streams[1]):
            relay = Relay(offer.name, streams, request)
            await relay.ask(bytearray())
            return await relay.respond(send)

    async def _health(self, _: Request) -> Response:
        await self._has_started.wait()
        if self._has_failed:
            raise ApiError("the model did not load", 503)
        return json_response({"status": "ok"})


class _Asgi:
    """A route that sends its response itself."""

    def __init__(self, handle: Callable[[Request, Send], Awaitable[None]]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._handle(Request(scope, receive), send)
        except ClientDisconnect as error:
            release_frames(error)
        except Exception as error:
            response = error_response(ApiError.of(error), scope["path"])
            release_frames(error)
            await response(scope, receive, send)


def _read(content: bytearray) -> tuple[object, object, bool]:
    """Return a body's `model` and `keep_alive`, and whether it has nothing to answer."""
    if not isinstance(fields := parsed(content), dict):
        raise ApiError("the body is not a JSON object")
    is_empty = not any(map(fields.get, ("messages", "prompt", "suffix")))
    return fields.get("model"), fields.get("keep_alive"), is_empty
