"""Copies a batch from a worker in stripes, over several connections, straight into its final memory."""

import collections
import concurrent.futures
import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from feedline._transport.base import Receiver
from feedline.errors import UnavailableError
from feedline.v1 import worker_pb2 as wire

MOST_CONNECTIONS = 4
_LEAST_BYTES_A_STRIPE = 1 << 22
# A smaller batch crosses in a few milliseconds, which is not worth a process.
LEAST_BYTES_FOR_A_HELPER = 1 << 22


class StripeConnection(Protocol):
    def read(self, secret: bytes, offset: int, target: np.ndarray) -> None:
        """Fill `target` from that place in a segment. For one thread at a time."""

    def cancel(self) -> None:
        """Make reads fail, now and later. Any thread may call this."""

    def close(self) -> None: ...


class _Stripe(NamedTuple):
    thread: concurrent.futures.ThreadPoolExecutor
    read: Callable[[], None]


def connection_count() -> int:
    """One connection is bound by a single core at each end."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(MOST_CONNECTIONS, cores)


def broken_off(address: str) -> UnavailableError:
    return UnavailableError(f"the stream from the worker at {address} broke off in a batch.")


class StripeReader(Receiver):
    """Each connection reads its stripes in turn, so the next batch begins while the last stripes of one are read."""

    def __init__(self, connections: Sequence[StripeConnection], allocate: Callable[[int], np.ndarray]) -> None:
        self._allocate = allocate
        self._connections = connections
        self._turns = collections.deque(
            (connection, concurrent.futures.ThreadPoolExecutor(1, "feedline-receive")) for connection in connections
        )

    def receive(self, batch: wire.Batch) -> np.ndarray:
        memory = self._allocate(batch.size)
        own, *others = self._stripes(batch, memory)
        started = [stripe.thread.submit(stripe.read) for stripe in others]
        try:
            own.read()
        except BaseException:
            self.cancel()
            concurrent.futures.wait(started)
            raise
        _finish(started)
        return memory

    def start(self, batch: wire.Batch, memory: np.ndarray) -> Callable[[], None]:
        return functools.partial(
            _finish, [stripe.thread.submit(stripe.read) for stripe in self._stripes(batch, memory)]
        )

    def cancel(self) -> None:
        for connection in self._connections:
            connection.cancel()

    def close(self) -> None:
        self.cancel()
        for connection, thread in self._turns:
            thread.shutdown()
            connection.close()

    def _stripes(self, batch: wire.Batch, memory: np.ndarray) -> list[_Stripe]:
        count = min(len(self._turns), max(1, batch.size // _LEAST_BYTES_A_STRIPE))
        stripes = []
        for number in range(count):
            start, end = batch.size * number // count, batch.size * (number + 1) // count
            connection, thread = self._turns[0]
            read = functools.partial(connection.read, batch.segment.secret, start, memory[start:end])
            stripes.append(_Stripe(thread, read))
            if batch.size >= _LEAST_BYTES_A_STRIPE:  # for small batches the other connections need never be made
                self._turns.rotate()
        return stripes


def _finish(stripes: Sequence[concurrent.futures.Future[None]]) -> None:
    concurrent.futures.wait(stripes)  # before any error, for pinned memory must not be freed under them
    for stripe in stripes:
        stripe.result()
