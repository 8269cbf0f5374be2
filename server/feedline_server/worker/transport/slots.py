"""The slots that carry one stream's finished batches.

A slot belongs to the loader from delivery until it releases the slot. With none free the producer
waits, so a batch in use is never overwritten. Segments are never reused after their stream ends.

When the slots run out, the loader is the slower side. With a `burst` above 1, the producer then waits until the loader
has given back that many, so that several batches' kernels start together and take one turn on a shared GPU.
"""

import itertools
import mmap
import threading
from dataclasses import dataclass

import numpy as np

from feedline.errors import ArgumentError, UnavailableError
from feedline.v1 import worker_pb2 as wire
from feedline_server.worker.transport.base import Segment, Transport

# A loader that keeps more slots than it was offered is served after this long, instead of never.
_MOST_SECONDS_FOR_A_BURST = 1


@dataclass(eq=False)
class Slot:
    number: int
    segment: Segment | None = None
    handle: wire.Segment | None = None

    @property
    def target(self) -> np.ndarray | int:
        assert self.segment is not None
        return self.segment.target


class SlotPool:
    def __init__(self, count: int, transport: Transport, burst: int = 1) -> None:
        self._most_delivered = count - burst
        self._transport = transport
        self._slots = [Slot(number) for number in range(count)]
        self._free = self._slots[::-1]
        self._allowed = count
        self._delivered: set[int] = set()
        self._segment_ids = itertools.count(1)
        self._changed = threading.Condition()
        self._stopped = self._ran_out = False

    def acquire(self, nbytes: int) -> Slot:
        """A free slot of at least this size. Only one thread may call this."""
        with self._changed:
            if self._ran_out:
                self._changed.wait_for(self._has_room_for_a_burst, _MOST_SECONDS_FOR_A_BURST)
            self._changed.wait_for(lambda: self._next_free() or self._stopped)
            if self._stopped or not (slot := self._next_free()):
                raise UnavailableError("the stream has ended.")
            self._free.remove(slot)
            self._ran_out = not self._free
        try:
            self.fit(slot, nbytes)
        except BaseException:
            self.put_back(slot)
            raise
        return slot

    def fit(self, slot: Slot, nbytes: int) -> None:
        """Make an acquired slot at least this large. Nothing may be writing to it."""
        if slot.segment is None or slot.segment.size < nbytes:
            self._renew(slot, nbytes)

    def allow(self, count: int) -> None:
        """From now on, use only the first `count` slots."""
        with self._changed:
            self._allowed = count
            self._changed.notify()

    def put_back(self, slot: Slot) -> None:
        with self._changed:
            self._free.append(slot)
            self._changed.notify()

    def deliver(self, slot: Slot) -> None:
        self._delivered.add(slot.number)

    def release(self, number: int) -> None:
        if number not in self._delivered:
            raise ArgumentError(f"slot {number} was released, but the loader does not hold it.")
        self._delivered.remove(number)
        self.put_back(self._slots[number])

    def stop(self) -> None:
        """Make `acquire` raise from now on."""
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def close(self) -> None:
        """Free the segments. Nothing may be writing to them."""
        for slot in self._slots:
            self._empty(slot)

    def _next_free(self) -> Slot | None:
        for slot in reversed(self._free):
            if slot.number < self._allowed:
                return slot
        return None

    def _has_room_for_a_burst(self) -> bool:
        return self._stopped or (bool(self._free) and len(self._delivered) <= self._most_delivered)

    def _renew(self, slot: Slot, nbytes: int) -> None:
        if slot.segment is not None:
            nbytes += nbytes // 4  # batches of this stream differ in size, so leave room for the next
        self._empty(slot)
        slot.segment = segment = self._transport.allocate(max(nbytes, mmap.PAGESIZE))
        slot.handle = wire.Segment(id=next(self._segment_ids), size=segment.size, secret=segment.secret)

    @staticmethod
    def _empty(slot: Slot) -> None:
        segment, slot.segment = slot.segment, None
        if segment is not None:
            segment.close()
