"""Which models a router loads and unloads. The processes are stand-ins, which the tests drive."""

import asyncio
import contextlib
import math
from pathlib import Path

import pytest

from lookup_cli.protocol.errors import ApiError
from lookup_cli.server.router.catalog import Offer
from lookup_cli.server.router.pool import Limits, Pool


class StandIn:
    def __init__(self, offer, on_change, report):
        self.name, self._on_change, self.report = offer.name, on_change, report
        self.is_stopping = self.has_ended = False

    async def loaded(self):
        pass

    def stop(self):
        if not self.is_stopping:
            self.is_stopping = True
            asyncio.get_running_loop().call_soon(self._end)

    def _end(self):
        self.has_ended = True
        self._on_change()


class Rig:
    def __init__(self, most=math.inf, memory=math.inf, idle=math.inf, gpu=None):
        self.started, self.now, self._memory, self._gpu = [], 0, memory, gpu
        self.pool = Pool(Limits(most, idle, 0, 2), self._start, self._room, lambda: self.now)

    def _start(self, offer, on_change):
        self.started.append(offer.name)
        taken = sum(seat.size for seat in self.pool.seats.values()) + offer.path.stat().st_size
        report = {"meta": {"size_vram": offer.path.stat().st_size}} | (
            {} if self._gpu is None else {"gpu_room": self._gpu - taken}
        )
        return StandIn(offer, on_change, report)

    def _room(self):
        return self._memory - sum(seat.size for seat in self.pool.seats.values())

    async def ask(self, name, size=1, **options):
        """Return a request, which is under way or waits until it is cancelled."""
        Path(name).write_bytes(bytes(size))

        async def request():
            async with self.pool.using(Offer(name, Path(name), ()), **options):
                task.is_served = True
                await asyncio.Event().wait()

        task = asyncio.ensure_future(request())
        task.is_served = False
        await self.later(0)
        return task

    async def end(self, *tasks):
        for task in tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        await self.later(0)

    async def use(self, name, size=1, **options):
        task = await self.ask(name, size, **options)
        assert task.is_served
        await self.end(task)
        self.now += 0.01

    async def later(self, seconds):
        self.now += seconds
        for _ in range(10):
            self.pool.settle()
            await asyncio.sleep(0)

    @property
    def loaded(self):
        return "".join(sorted(self.pool.seats))


def in_a_loop(test):
    def run():
        asyncio.run(test())

    return run


@in_a_loop
async def test_the_least_recently_used_idle_model_makes_room():
    rig = Rig(most=3)
    busy = await rig.ask("a")
    for name in "bcbd":
        await rig.use(name)
    assert rig.loaded == "abd" and rig.started == list("abcd") and not busy.done()


@in_a_loop
async def test_memory_makes_as_many_leave_as_it_must_and_a_model_alone_is_always_tried():
    for rig in Rig(memory=100), Rig(gpu=100):
        for name, size in ("a", 30), ("b", 30), ("c", 30), ("d", 35):
            await rig.use(name, size)
        assert rig.loaded == "bcd"
        await rig.use("e", 500)
        assert rig.loaded == "e"


@in_a_loop
async def test_a_model_that_is_always_busy_starves_no_other():
    rig = Rig(most=1)
    first, other, second = [await rig.ask(name) for name in "aba"]
    assert second.is_served and not other.is_served
    await rig.later(3)
    third = await rig.ask("a")
    assert not third.is_served
    await rig.end(first, second)
    assert other.is_served and not third.is_served
    await rig.end(other)
    assert third.is_served and rig.started == list("aba")


@in_a_loop
async def test_a_request_that_leaves_the_line_holds_nobody_back():
    rig = Rig(most=1)
    _busy, other = [await rig.ask(name) for name in "ab"]
    await rig.later(3)
    late = await rig.ask("a")
    await rig.end(other)
    assert late.is_served and rig.started == ["a"]


@in_a_loop
async def test_idle_models_sleep_after_their_own_time():
    rig = Rig(idle=10)
    busy = await rig.ask("a")
    for name, seconds in ("b", None), ("c", 100), ("d", math.inf), ("e", 0):
        await rig.use(name, idle_seconds=seconds)
    for seconds, loaded in (9, "abcd"), (2, "acd"), (100, "ad"):
        await rig.later(seconds)
        assert rig.loaded == loaded
    await rig.end(busy)
    await rig.later(9)
    assert rig.loaded == "ad"


@in_a_loop
async def test_each_models_line_is_bounded_and_the_end_empties_it():
    rig = Rig(most=1)
    _busy, *waiting, refused, other = [await rig.ask(name) for name in "abbbc"]
    with pytest.raises(ApiError, match="queue for b is full"):
        await refused
    rig.pool.close()
    for task in (*waiting, other):
        with pytest.raises(ApiError, match="shutting down"):
            await task
    assert rig.started == ["a"]
