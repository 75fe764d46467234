"""Slow work that must not hold up the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from lookup_base.threads import start_thread

Result = TypeVar("Result")


async def off_loop(function: Callable[[], Result]) -> Result:
    """Run `function` on a thread of its own.

    In a pool, a few slow requests would make all others wait, and the pool would delay the exit.
    """
    return await asyncio.wrap_future(start_thread(function))
