"""What the routes share: the response form, and waiting for a change."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

T = TypeVar("T")

_POLL_SECONDS = 0.3


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        # Escaped to ASCII, because a file's name need not be valid Unicode.
        return json.dumps(content).encode()


class Changes:
    """Lets requests wait for the registry to change without each holding a thread."""

    def __init__(self, shared: bool) -> None:
        """Changes to a `shared` registry may come from another replica, which cannot announce them."""
        self._next = asyncio.Event()
        self._longest_wait = _POLL_SECONDS if shared else math.inf

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def until(self, look: Callable[[], T], done: Callable[[T], object], seconds: float) -> T:
        """Look now and after each change, until the result is done or the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            change = self._next
            result = await run_in_threadpool(look)
            if done(result) or time.monotonic() >= deadline:
                return result
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(change.wait(), min(deadline - time.monotonic(), self._longest_wait))
