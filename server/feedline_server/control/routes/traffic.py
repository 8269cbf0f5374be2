"""Bounds the memory of the bodies and answers in hand, and lets equal ones share it.

Each size has its own lane in each direction. So a request waits only behind its like, and a worker that loads a version
never waits for a registration. Nothing may wait for room while it holds some.
"""

import asyncio
import contextlib
import hashlib
import io
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from feedline_server.control.routes.lanes import Lane, TooSlowError
from feedline_server.control.routes.limits import MAX_PIPELINE_BYTES, chunks_of, stated_length

T = TypeVar("T")

# About what the HTTP server buffers for any connection.
_SMALL_BYTES = 256 << 10
_MEDIUM_BYTES = 16 << 20
_PIECE_BYTES = 256 << 10
_LATEST_SECONDS = 60


class _Lanes:
    def __init__(self) -> None:
        # Parsing holds the GIL, so more threads for large work would only take more memory.
        self._small = Lane(64 << 20, threads=8, cleans_up=False)
        self._medium, self._large = Lane(64 << 20), Lane(MAX_PIPELINE_BYTES)

    def __getitem__(self, size: int) -> Lane:
        return self._small if size <= _SMALL_BYTES else self._medium if size <= _MEDIUM_BYTES else self._large


class _Shared(Generic[T]):
    """One result for all who ask while it is in use, and the room that it holds for that long."""

    def __init__(self, work: Coroutine[Any, Any, T], held: contextlib.ExitStack) -> None:
        self.result, self.held, self.users = asyncio.create_task(work), held, 0


class Traffic:
    def __init__(self) -> None:
        self._incoming, self._outgoing = _Lanes(), _Lanes()
        self._shared: dict[Hashable, _Shared[Any]] = {}
        self._latest: dict[Hashable, Any] = {}  # one result, for the ranks that come a little later

    async def run(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """Do work on so many bytes of a graph or a snapshot, in its turn."""
        return await self._incoming[size].run(work, *arguments)

    async def receive(
        self,
        request: Request,
        limit: int,
        subject: Hashable,
        prepare: Callable[[bytes], Any],
        finish: Callable[[Any], Any] | None = None,
        other_bytes: int = 0,
    ) -> Any:
        """Give the body to `prepare`, once for equal bodies on one subject. It opens `other_bytes` besides.

        Its result goes to each caller's own `finish`, if there is one, and must then depend on the body alone.
        """
        with contextlib.ExitStack() as held:
            body, digest = await self._read(request, limit, held)
            key, size = (subject, digest), len(body) + other_bytes
            if key not in self._shared:
                self._shared[key] = _Shared(self._prepare(key, size, prepare, body), held.pop_all())
            del body  # an equal one gives up its copy and its room
        async with self._using(key) as prepared:
            if not finish:
                return prepared
            if size > _SMALL_BYTES and key not in self._latest:
                self._latest.clear()
                self._latest[key] = prepared
                asyncio.get_running_loop().call_later(_LATEST_SECONDS, self._latest.pop, key, None)
            return await self.run(size, finish, prepared)

    def answer(self, key: Hashable, size: int, load: Callable[[], bytes], **options: Any) -> Response:
        """`key` names what `load` gives. `options` are a Response's, and bytes for its `head` and `tail`."""
        lane = self._outgoing[size]

        async def loaded(held: contextlib.ExitStack) -> bytes:
            await lane.take(size, held)
            return await lane.run(load)

        def content() -> contextlib.AbstractAsyncContextManager[bytes]:
            if key not in self._shared:
                self._shared[key] = _Shared(loaded(held := contextlib.ExitStack()), held)
            return self._using(key)

        return _Answer(content, lane, **options)

    async def _prepare(self, key: Hashable, size: int, prepare: Callable[[bytes], T], body: bytes) -> T:
        return self._latest[key] if key in self._latest else await self.run(size, prepare, body)

    async def _read(self, request: Request, limit: int, held: contextlib.ExitStack) -> tuple[bytes, bytes]:
        """The body and its hash. Its sender is made to wait once it is no longer small."""
        chunks, digest = chunks_of(request, limit), hashlib.sha256()
        with io.BytesIO() as body:  # closed, or a traceback would keep it

            async def read_past(most: int) -> None:
                while body.tell() <= most and (chunk := await anext(chunks, None)) is not None:
                    body.write(chunk)
                    digest.update(chunk)

            await read_past(_SMALL_BYTES)
            if body.tell() > _SMALL_BYTES:
                lane = self._incoming[size := stated_length(request) or limit]
                await lane.take(size, held)
                async with lane.pacing(body.tell):
                    await read_past(limit)
            return body.getvalue(), digest.digest()

    @contextlib.asynccontextmanager
    async def _using(self, key: Hashable) -> AsyncIterator[Any]:
        shared = self._shared[key]
        shared.users += 1
        try:
            yield await asyncio.shield(shared.result)
        finally:
            shared.users -= 1
            if not shared.users:
                del self._shared[key]
                shared.result.cancel()
                shared.held.close()


class _Answer(Response):
    """Sent in pieces, since the HTTP server would copy all that the caller has yet to read."""

    def __init__(
        self,
        content: Callable[[], contextlib.AbstractAsyncContextManager[bytes]],
        lane: Lane,
        head: bytes = b"",
        tail: bytes = b"",
        media_type: str = "application/octet-stream",
        status_code: int = 200,
    ) -> None:
        super().__init__(None, status_code, media_type=media_type)
        self._content, self._lane, self._head, self._tail = content, lane, head, tail

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent = 0
        async with self._content() as content:
            self.headers["content-length"] = str(len(self._head) + len(content) + len(self._tail))
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            # The connection of an answer that is left unfinished is closed, and the caller tries again.
            with contextlib.suppress(TooSlowError):
                async with self._lane.pacing(lambda: sent):
                    for part in (self._head, content, self._tail):
                        for start in range(0, len(part), _PIECE_BYTES):
                            piece = part[start : start + _PIECE_BYTES]
                            await send({"type": "http.response.body", "body": piece, "more_body": True})
                            sent += len(piece)
                            await asyncio.sleep(0)  # a quick reader would keep the event loop to itself
                    await send({"type": "http.response.body"})
