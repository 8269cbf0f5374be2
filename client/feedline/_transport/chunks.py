"""The grpc transport: a batch is read in stripes, over several connections, straight into its final memory.

Both ends frame a ReadResponse by hand. The bytes on the wire are protobuf's, without the copies that a message makes.
A Run call's data is framed alike, in both directions.
"""

import collections
import concurrent.futures
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from feedline._service.endpoint import Endpoint
from feedline.errors import TransportError, UnavailableError
from feedline.v1 import worker_pb2 as wire

_READ = f"/{wire.DESCRIPTOR.services_by_name['WorkerService'].full_name}/Read"
_DATA_TAG = wire.ReadResponse.DATA_FIELD_NUMBER << 3 | 2
_MOST_CONNECTIONS = 4
_LEAST_BYTES_A_STRIPE = 1 << 22
# A worker must take a message this large on every call before it can refuse it, so it is no larger than pays.
INPUT_CHUNK_BYTES = 1 << 20


def encode_chunk(data: np.ndarray) -> bytes:
    """The serialized ReadResponse that holds these bytes."""
    return _header(len(data)) + data.data


def encode_chunks(pieces: Iterable[np.ndarray], size: int) -> Iterator[bytes]:
    """These bytes one after another, as serialized messages of which all but the last hold `size`."""
    parts: list[memoryview] = []
    room = size
    for piece in pieces:
        while len(piece) >= room:
            yield b"".join([_header(size), *parts, piece[:room].data])
            parts, piece, room = [], piece[room:], size
        parts.append(piece.data)
        room -= len(piece)
    if room < size:
        yield b"".join([_header(size - room), *parts])


def decode_chunk(message: bytes) -> np.ndarray:
    if (data := _framed(message)) is not None:
        return data
    return np.frombuffer(wire.ReadResponse.FromString(message).data, np.uint8)  # a later worker may add fields


def parse_run_message(kind: type[wire.RunRequest | wire.RunResponse], message: bytes) -> Any:
    """The bytes of a chunk, or else the message, which is empty if it is damaged."""
    if (data := _framed(message)) is not None:
        return data
    try:
        parsed = kind.FromString(message)
    except DecodeError:
        return kind()
    return np.frombuffer(parsed.data, np.uint8) if parsed.HasField("data") else parsed


class IncomingChunks:
    """Takes the chunks of a Run call, from `parse_run_message`, into their final memory."""

    def __init__(self, messages: Iterator[Any]) -> None:
        self._messages = messages
        self._rest = np.empty(0, np.uint8)

    def fill(self, target: np.ndarray) -> bool:
        """Whether enough came before the stream ended or brought something else."""
        while len(target):
            if not len(self._rest):
                if not isinstance(chunk := next(self._messages, None), np.ndarray):
                    return False
                self._rest = chunk
            count = min(len(target), len(self._rest))
            target[:count] = self._rest[:count]
            target, self._rest = target[count:], self._rest[count:]
        return True

    def has_ended(self) -> bool:
        return not len(self._rest) and next(self._messages, None) is None


def _framed(message: bytes) -> np.ndarray | None:
    for start in range(2, min(6, len(message))):
        if message[:start] == _header(len(message) - start):
            return np.frombuffer(message, np.uint8, offset=start)
    return None


def _header(size: int) -> bytes:
    header = [_DATA_TAG]
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes([*header, size])


class ChunkReader:
    """Each connection reads its stripes in turn, so the next batch begins while the last stripes of one are read."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = min(_MOST_CONNECTIONS, cores)  # one connection is bound by a single core at each end
        self._connections = collections.deque(_Connection(endpoint, timeout) for _ in range(count))

    def start(self, batch: wire.Batch, memory: np.ndarray) -> list[concurrent.futures.Future[None]]:
        """Begin to read the batch. Pass the result to `finish`."""
        count = min(len(self._connections), max(1, batch.size // _LEAST_BYTES_A_STRIPE))
        stripes = []
        for number in range(count):
            start, end = batch.size * number // count, batch.size * (number + 1) // count
            stripes.append(self._connections[0].start(batch.segment.secret, start, memory[start:end]))
            if batch.size >= _LEAST_BYTES_A_STRIPE:  # for small batches the other connections need never be made
                self._connections.rotate()
        return stripes

    @staticmethod
    def finish(stripes: Sequence[concurrent.futures.Future[None]]) -> None:
        concurrent.futures.wait(stripes)  # before any error, for pinned memory must not be freed under them
        for stripe in stripes:
            stripe.result()

    def cancel(self) -> None:
        """Make all reads fail, now and later. Any thread may call this."""
        for connection in self._connections.copy():
            connection.cancel()

    def close(self) -> None:
        for connection in self._connections:
            connection.close()


class _Connection:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._timeout = timeout
        self._address = endpoint.address
        self._metadata = endpoint.metadata
        self._cancelled = False
        self._channel = endpoint.channel()
        self._call = self._channel.unary_stream(_READ, wire.ReadRequest.SerializeToString)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "feedline-receive")

    def start(self, secret: bytes, offset: int, target: np.ndarray) -> concurrent.futures.Future[None]:
        return self._thread.submit(self._read, wire.ReadRequest(secret=secret, offset=offset, size=len(target)), target)

    def cancel(self) -> None:
        self._cancelled = True
        self._channel.close()

    def close(self) -> None:
        self.cancel()
        self._thread.shutdown()

    def _read(self, request: wire.ReadRequest, target: np.ndarray) -> None:
        try:
            for message in self._call(request, timeout=self._timeout, metadata=self._metadata):
                data = decode_chunk(message)
                target[: len(data)] = data
                target = target[len(data) :]
        except (grpc.RpcError, ValueError) as error:  # the second is what a closed channel raises
            # A worker forgets a stream's segments when the stream ends.
            if self._cancelled or (isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.NOT_FOUND):
                raise UnavailableError(f"the stream from the worker at {self._address} broke off in a batch.") from None
            raise
        if len(target):
            raise TransportError(f"the worker ended a batch {len(target):,} bytes early.")
