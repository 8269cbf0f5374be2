"""What the routes share: the response form, bounded bodies, and waiting for a change."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from feedline.errors import ArgumentError, LimitError

T = TypeVar("T")


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        # Escaped to ASCII, because a file's name need not be valid Unicode.
        return json.dumps(content).encode()


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise LimitError(f"the request is larger than the limit of {limit >> 20} MiB.")
    except ClientDisconnect:
        raise ArgumentError("the connection closed before the request was complete.") from None
    return bytes(body)


class Changes:
    """Lets requests wait for the registry to change without each holding a thread."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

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
                await asyncio.wait_for(change.wait(), deadline - time.monotonic())
