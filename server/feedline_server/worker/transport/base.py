"""What a transport is on the worker: memory that a batch is computed into and a loader can get at."""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from feedline.errors import LimitError
from feedline.v1 import worker_pb2 as wire

SECRET_BYTES = 16


@dataclass(eq=False)
class Segment:
    """Its secret travels only on the stream that owns it, so that is all the proof that a caller needs."""

    size: int
    target: np.ndarray | int  # host bytes, or a device address
    secret: bytes
    cleanup: contextlib.ExitStack

    def close(self) -> None:
        """Drop the worker's hold. A loader that has mapped the segment keeps it."""
        self.cleanup.close()


class Transport(Protocol):
    """One object serves all of a worker's streams. `refusal` says why the worker cannot use it, if it cannot."""

    refusal: str = ""

    def allocate(self, size: int) -> Segment:
        """A segment of at least this size, which a loader can reach with its secret."""

    def cost(self, segments: Sequence[int], batch_bytes: int) -> tuple[int, int]:
        """The bytes on the host and on the GPU for segments of these sizes, and for sending one such batch."""

    def offer(self, probes: contextlib.ExitStack, stream: contextlib.ExitStack) -> wire.Offer:
        """What a loader needs to test the transport. `probes` closes when it has chosen, and `stream` when it goes."""
        probe = self.allocate(mmap.PAGESIZE)
        probes.callback(probe.close)
        return wire.Offer(probe=wire.Segment(size=probe.size, secret=probe.secret))


def mapped_bytes(size: int, descriptor: int = -1) -> np.ndarray:
    """Mapped rather than taken from the heap, so that it returns to the system when its stream ends."""
    try:
        return np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
    except OSError as error:
        raise LimitError(f"the worker cannot map {size:,} bytes for a batch: {error.strerror}.") from None


def rounded_sum(sizes: Sequence[int], unit: int = mmap.PAGESIZE) -> int:
    return sum(size + -size % unit for size in sizes)
