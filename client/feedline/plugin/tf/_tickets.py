"""Gives each of a dataset's iterators its own epochs, in a form that TensorFlow's checkpoints can hold."""

import json
import threading
from typing import Any, NamedTuple

from feedline._core.order import Place
from feedline._loader.progress import Progress
from feedline.errors import StateError
from feedline.plugin.tf._batches import Batching
from feedline.plugin.tf._settings import in_a_cluster

# The epochs set aside for one endless iterator. How far it really got depends on TensorFlow's prefetching, so
# ranks that each went on from there could disagree, and would then repeat some samples and lose others.
_ENDLESS_EPOCHS = 1_000_000
_FORMAT = 1


class Ticket(NamedTuple):
    """Where an iterator starts, and in what order. Checkpoints store it."""

    iterator: str
    seed: int
    epoch: int
    is_chosen: bool  # by set_epoch
    terms: dict[str, Any]  # the rest of what decides its batches
    origin: str  # how to read the same again, for a message
    format: int = _FORMAT


class Tickets:
    """It also watches that ranks get the same epochs. Any of TensorFlow's threads calls it."""

    def __init__(self, batching: Batching, epochs: int | None) -> None:
        self._source, self._schedule = source, schedule = batching.source, batching.schedule
        self.seed, self._stride = source.seed, epochs or _ENDLESS_EPOCHS
        self._terms = {
            "batch_size": schedule.batch_size,
            "rank": schedule.rank,
            "world_size": schedule.world_size,
            "last_batch": "fill" if batching.fills else schedule.last_batch,
            "with_mask": batching.with_mask,
            "epochs": epochs,
            "digest": source.digest,
        }
        self._next, self._is_chosen = 0, False
        self._issued: dict[str, Ticket] = {}  # by iterator, oldest first
        self._unused: set[str] = set()
        self._progress = Progress("a dataset", is_read_ahead=True) if schedule.is_divided or in_a_cluster() else None
        self._lock = threading.Lock()

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            self._next, self._is_chosen = epoch, True

    def issue(self, iterator: str) -> bytes:
        """At an iterator's first batch. One that asks twice was restored to before that."""
        with self._lock:
            if self._is_chosen or iterator not in self._issued:
                ticket = Ticket(iterator, self.seed, self._next, self._is_chosen, self._terms, self._source.origin)
                self._issued[iterator] = ticket
                self._unused.add(iterator)
                self._next, self._is_chosen = ticket.epoch + self._stride, False
            return json.dumps(self._issued[iterator]._asdict()).encode()

    def use(self, text: bytes) -> Ticket:
        """A ticket that was not just issued comes from a checkpoint, and later iterators go on after its epochs."""
        fields = json.loads(text)
        if fields["format"] > _FORMAT:
            raise StateError(f"the checkpoint has format {fields['format']}; this release reads up to {_FORMAT}.")
        ticket = Ticket(**fields)
        with self._lock:
            if ticket.iterator in self._unused:
                self._unused.remove(ticket.iterator)
                return ticket
            self._require_the_same_batches(ticket)
            self.seed, self._next, self._is_chosen = ticket.seed, ticket.epoch + self._stride, False
            # A restore also rewinds the generator of the iterators' numbers, so later ones come up again.
            while self._issued and next(reversed(self._issued)) != ticket.iterator:
                self._issued.popitem()
            self._issued[ticket.iterator] = ticket
        return ticket

    def note(self, ticket: Ticket, step: int) -> None:
        if self._progress:
            with self._lock:
                self._source.report(self._progress.note(self._schedule, Place(ticket.epoch, 0), step, ticket.is_chosen))

    def _require_the_same_batches(self, ticket: Ticket) -> None:
        if self._source.external:
            raise StateError("the place of an external source cannot be restored. Use set_epoch, or skip its inputs.")
        if ticket.terms["digest"] != self._terms["digest"]:
            raise StateError(
                f"the checkpoint is of another graph, other files or other code: it read {ticket.origin}. "
                "Make the dataset as it was, or leave the iterator out of the checkpoint and use set_epoch."
            )
        own = self._terms | ({} if self._source.is_seed_fresh else {"seed": self.seed})
        saved = ticket.terms | {"seed": ticket.seed}
        for name, value in own.items():
            if saved[name] != value:
                raise StateError(
                    f"the checkpoint is of a dataset with {name}={saved[name]!r}, and this one has {value!r}. "
                    "Make it as it was, or leave the iterator out of the checkpoint and use set_epoch."
                )
