"""Which models are loaded: each on demand, and the least recently used one makes room."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lookup_cli.llama.machine import free_memory
from lookup_cli.llama.shards import weights_size
from lookup_cli.protocol.errors import ApiError
from lookup_cli.server.router.catalog import Offer
from lookup_cli.server.router.worker import Worker

# Once a request has waited so long for a busy model's place, that model takes no new requests.
_PATIENCE_SECONDS = 2


class Limits(NamedTuple):
    max_models: float
    idle_seconds: float
    margin: int  # The bytes that a model needs beyond its weights.
    max_waiting: int  # For each model.


@dataclass
class Seat:
    """A model that is loading or loaded."""

    worker: Worker
    size: int
    idle_seconds: float  # After which it leaves.
    used: float
    num_requests: int = 0
    gpu_freed: int = 0  # By models that have left since this one reported what the GPU had free.


@dataclass(eq=False)
class _Waiter:
    offer: Offer
    seat: "asyncio.Future[Seat]"
    since: float


class Pool:
    """Only the event loop uses it."""

    def __init__(
        self,
        limits: Limits,
        start: Callable[[Offer, Callable[[], None]], Worker],
        room: Callable[[], int] = free_memory,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._limits, self._start, self._room, self._clock = limits, start, room, clock
        self.seats: dict[str, Seat] = {}
        self.reports: dict[str, dict[str, Any]] = {}  # The latest of each model that was loaded.
        self._line: list[_Waiter] = []
        self._num_waiting: Counter[str] = Counter()
        self._is_closed = False

    def status(self, offer: Offer) -> str:
        if not (seat := self.seats.get(offer.name)) or seat.worker.is_stopping:
            return "unloaded"
        return "loaded" if seat.worker.report else "loading"

    def seconds_left(self, seat: Seat) -> float:
        return seat.idle_seconds - (0 if seat.num_requests else self._clock() - seat.used)

    @contextlib.asynccontextmanager
    async def using(self, offer: Offer, idle_seconds: float | None = None) -> AsyncIterator[Worker]:
        """Wait until the model is loaded, and keep it so. `idle_seconds` then holds for it."""
        if offer.name not in self.seats and not (offer.path and offer.path.is_file()):
            remedy = "is not downloaded; run `lookup models --fetch`, and restart the server"
            cause = "has no file at its path" if offer.path else remedy
            raise ApiError(f"{offer.name} {cause}", 404, code="model_not_found")
        if self._num_waiting[offer.name] >= self._limits.max_waiting:
            raise ApiError(f"the queue for {offer.name} is full", 429, code="queue_full")
        waiter = _Waiter(offer, asyncio.get_running_loop().create_future(), self._clock())
        self._line.append(waiter)
        try:
            self._num_waiting[offer.name] += 1
            try:
                self.settle()
                seat = await waiter.seat
                await seat.worker.loaded()
            finally:
                self._num_waiting[offer.name] -= 1
            seat.idle_seconds = seat.idle_seconds if idle_seconds is None else idle_seconds
            yield seat.worker
        finally:
            if waiter in self._line:
                self._line.remove(waiter)
            elif not waiter.seat.exception():
                seat = waiter.seat.result()
                seat.num_requests -= 1
                seat.used = seat.used if seat.num_requests else self._clock()
            self.settle()

    async def unload(self, offer: Offer) -> None:
        """A busy model leaves when its requests have ended, and this does not wait for that."""
        if seat := self.seats.get(offer.name):
            seat.idle_seconds = 0
            self.settle()
            if seat.worker.is_stopping:
                await asyncio.shield(seat.worker.life)

    def close(self) -> list[Worker]:
        """Stop every model, and return their processes."""
        self._is_closed = True
        for seat in self.seats.values():
            seat.worker.stop()
        self.settle()
        return [seat.worker for seat in self.seats.values()]

    def settle(self) -> None:
        """Act on what has changed, and on the time that has passed."""
        for name, seat in list(self.seats.items()):
            if seat.worker.report:
                self.reports[name] = seat.worker.report
            if seat.worker.has_ended:
                later = list(self.seats.values())[list(self.seats).index(name) + 1 :]
                for other in (it for it in later if it.worker.report):
                    other.gpu_freed += seat.worker.report.get("meta", {}).get("size_vram", 0)
                del self.seats[name]
        self._serve_the_line()
        for seat in self.seats.values():
            if not seat.num_requests and self.seconds_left(seat) <= 0:
                seat.worker.stop()

    def _serve_the_line(self) -> None:
        """Models load in the order in which they were asked for, so that none is starved."""
        is_blocked, draining = False, None
        for waiter in [it for it in self._line if not it.seat.cancelled()]:
            if self._is_closed:
                self._line.remove(waiter)
                waiter.seat.set_exception(ApiError("the server is shutting down", 503))
                continue
            if not (is_blocked or waiter.offer.name in self.seats):
                if self._has_room(size := _size_of(waiter.offer)):
                    worker = self._start(waiter.offer, self.settle)
                    idle_seconds = self._limits.idle_seconds
                    self.seats[waiter.offer.name] = Seat(worker, size, idle_seconds, self._clock())
                else:
                    is_blocked, draining = True, self._make_room(waiter)
            seat = self.seats.get(waiter.offer.name)
            if seat and seat is not draining and not seat.worker.is_stopping:
                seat.num_requests, seat.used = seat.num_requests + 1, self._clock()
                self._line.remove(waiter)
                waiter.seat.set_result(seat)

    def _has_room(self, size: int) -> bool:
        """A model that is alone is always tried. On a GPU, a later one gets what is left there."""
        seats, margin = self.seats.values(), self._limits.margin
        if not seats or len(seats) >= self._limits.max_models:
            return not seats
        coming = sum(seat.size + margin for seat in seats if not seat.worker.report)
        rooms = [seat.worker.report.get("gpu_room", math.inf) + seat.gpu_freed for seat in seats]
        return min(self._room(), *rooms) - coming >= size + margin

    def _make_room(self, waiter: _Waiter) -> Seat | None:
        """Stop an idle model. If all are busy, return any that is to take no more requests."""
        seats = self.seats.values()
        if any(seat.worker.is_stopping for seat in seats):
            return None
        seat = min(seats, key=lambda it: (bool(it.num_requests), it.used))
        if not seat.num_requests:
            seat.worker.stop()
        is_due = self._clock() - waiter.since >= _PATIENCE_SECONDS
        return seat if is_due and seat.worker.report else None


def _size_of(offer: Offer) -> int:
    with contextlib.suppress(OSError):  # Its process will name the cause.
        return weights_size(offer.path) if offer.path else 0
    return 0
