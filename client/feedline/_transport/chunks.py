"""Frames the chunks of Read and Run calls by hand, at both ends.

The bytes on the wire are protobuf's, without the copies that a message makes.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from feedline.v1 import worker_pb2 as wire

_DATA_TAG = wire.ReadResponse.DATA_FIELD_NUMBER << 3 | 2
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
