"""Decides which batches go through the cache, and has each of those computed once.

A batch is computed straight into its loader's slot unless another loader is expected to ask for it. Two loaders of a
version expect each other once they have asked for the same batch, so the ranks of one job never do. A loader that has
not asked for anything yet is expected by all. One that has let a whole cache of batches go by is expected no longer.
The trainers of a sweep start one after another, so a batch that has to be computed again is kept for the next one.

The first to ask for a shared batch leads: it computes the batch, and the others wait. That needs none of its loader's
slots, so they do not wait for a trainer.
"""

import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline._core.order import Rows
from feedline_server.engine.compile.program import Computed, Prepared
from feedline_server.worker.memory.cost import BatchSizes
from feedline_server.worker.sharing.batch_cache import BatchCache, Entry, Key

_REMEMBERED_FOR_EACH_MEMBER = 512


@dataclass(eq=False)
class Member:
    """A loader, among those of its version."""

    group: "_Group"
    peers: set["Member"] = field(default_factory=set)
    passed_bytes: int = 0  # stored for it since it last asked for a batch that another had


class Lead(NamedTuple):
    """The duty to compute a batch for others. It ends with `Sharing.compute` or `Sharing.end`."""

    key: Key
    expected: list[Member]
    entry: Future[Entry | None]


class _Group:
    def __init__(self) -> None:
        self.members: set[Member] = set()
        self.undecided: set[Member] = set()
        self.future_member = Member(self)  # stands for those who have yet to join
        self._requesters = collections.OrderedDict[Rows, tuple[Member, ...]]()

    def note(self, member: Member, rows: Rows) -> set[Member]:
        """Record a request, and return those who are likely to make it later."""
        self.undecided.discard(member)
        requesters = self._requesters.pop(rows, ())
        if member in requesters:
            requesters = ()  # another pass over the same batches has begun
        for other in self.members.intersection(requesters):
            other.peers.add(member)
            member.peers.add(other)
            member.passed_bytes = 0
        self._requesters[rows] = (*self.members.intersection(requesters), member)
        while len(self._requesters) > _REMEMBERED_FOR_EACH_MEMBER * len(self.members):
            self._requesters.popitem(last=False)
        return (member.peers | self.undecided | ({self.future_member} if requesters else set())).difference(requesters)


class Sharing:
    def __init__(self, cache: BatchCache) -> None:
        self.computed = self.hits = 0
        self._cache = cache
        self._groups: dict[Hashable, _Group] = {}
        self._leads: dict[Key, Lead] = {}
        self._lock = threading.Lock()

    @property
    def loaders(self) -> int:
        with self._lock:
            return sum(len(group.members) for group in self._groups.values())

    @contextlib.contextmanager
    def joining(self, name: Hashable) -> Iterator[Member]:
        """A group is the loaders that get the same batch for the same rows. Its batches go with its last loader."""
        with self._lock:
            member = Member(group := self._groups.setdefault(name, _Group()))
            group.members.add(member)
            group.undecided.add(member)
            group.future_member.passed_bytes = 0
        try:
            yield member
        finally:
            with self._lock:
                group.members.remove(member)
                group.undecided.discard(member)
                while member.peers:
                    member.peers.pop().peers.remove(member)
                if was_last := not group.members:
                    del self._groups[name]
            if was_last:
                self._cache.drop_group(group)

    def find(self, member: Member, rows: Rows) -> Entry | Lead | None:
        """The finished batch, or the lead in computing it, or None if the member is to compute it for itself."""
        key = member.group, rows
        with self._lock:
            expected = [each for each in member.group.note(member, rows) if each.passed_bytes < self._cache.capacity]
            entry, lead = self._cache.get(key), self._leads.get(key)
            if expected and not (entry or lead):
                self._leads[key] = Lead(key, expected, Future())
                return self._leads[key]
        # After a failure each tries for itself, since the cause may lie with the loader that led.
        if entry := entry or (lead.entry.result() if lead else None):
            with self._lock:
                self.hits += 1
                member.passed_bytes = 0
        return entry

    def compute(self, lead: Lead, sizes: BatchSizes, batch: Prepared) -> Prepared | Computed:
        """The batch, finished in the cache, or as it was if that has no room."""
        entry = None
        try:
            entry = self._cache.compute(lead.key, batch, sizes)
            return entry.batch if entry else batch
        finally:
            self.end(lead, entry)

    def end(self, lead: Lead, entry: Entry | None = None) -> None:
        with self._lock:
            for each in lead.expected:
                each.passed_bytes += entry.batch.block.nbytes if entry else 0
            self._leads.pop(lead.key).entry.set_result(entry)

    def count_computed(self) -> None:
        with self._lock:
            self.computed += 1
