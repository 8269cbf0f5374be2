"""The slots that carry one stream's finished batches. The stream's admission guards them with its lock.

A slot belongs to the loader from delivery until it releases the slot, so a batch in use is never overwritten.
Segments are never reused after their stream ends.

When the slots run out, the loader is the slower side. With a `burst` above 1, launches then wait until the loader has
given back that many, so that several batches' kernels start together and take one time slice of a shared GPU.
"""

import itertools
import mmap
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from feedline.errors import ArgumentError
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.memory.arenas import with_room
from feedline_server.worker.transport.base import Segment, Transport


@dataclass(eq=False)
class Slot:
    number: int
    transport: Transport
    segment_ids: Iterator[int]
    size: int = 0  # of the segment that it has, or is about to get
    segment: Segment | None = None
    handle: wire.Segment | None = None

    def target(self) -> np.ndarray | int:
        if self.segment is None or self.segment.size < self.size:
            self.close()
            self.segment = self.transport.allocate(self.size)
            self.handle = wire.Segment(id=next(self.segment_ids), size=self.segment.size, secret=self.segment.secret)
        return self.segment.target

    def close(self) -> None:
        """Nothing may be writing to it."""
        segment, self.segment = self.segment, None
        if segment:
            segment.close()


class SlotPool:
    """Only the first `allowed` slots are handed out."""

    def __init__(self, count: int, transport: Transport, burst: int) -> None:
        self.allowed = count
        self.ran_out = False
        self._most_delivered = count - burst
        segment_ids = itertools.count(1)
        self._slots = [Slot(number, transport, segment_ids) for number in range(count)]
        self._free = self._slots[::-1]
        self._delivered: set[int] = set()

    @property
    def is_short_of_a_burst(self) -> bool:
        return self.ran_out and bool(self._free) and len(self._delivered) > self._most_delivered

    def sizes_from(self, number: int) -> list[int]:
        return [slot.size for slot in self._slots[number:]]

    def acquire(self, nbytes: int) -> Slot | None:
        slot = next((slot for slot in reversed(self._free) if slot.number < self.allowed), None)
        if slot is None:
            return None
        self._free.remove(slot)
        self.ran_out = not self._free
        if slot.segment is None:
            slot.size = max(nbytes, mmap.PAGESIZE)
        elif slot.segment.size < nbytes:
            slot.size = with_room(nbytes)
        return slot

    def hand_on(self, slot: Slot, delivered: bool) -> None:
        """To the loader, or else to the next batch."""
        if delivered:
            self._delivered.add(slot.number)
        else:
            self._free.append(slot)

    def release(self, number: int) -> None:
        if number not in self._delivered:
            raise ArgumentError(f"slot {number} was released, but the loader does not hold it.")
        self._delivered.remove(number)
        self._free.append(self._slots[number])

    def close(self) -> None:
        for slot in self._slots:
            slot.close()
