"""What a DataLoader has in one process: its registration, its Loaders, and the loops that read from them."""

import os
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._arrays.batch import Batch
from feedline._core.warning import warn_once
from feedline._fetch.bad_samples import BadSample
from feedline._fetch.stats import LoaderStats
from feedline._loader.loader import Loader
from feedline.errors import DataError
from feedline.plugin._dataloader.epochs import Pass
from feedline.plugin._dataloader.plans import Work
from feedline.plugin._dataloader.readers import Readers
from feedline.plugin._dataloader.registration import Registrar, Registration

_BATCH_SECONDS = 600
# On top of a `timeout`, for processes to start, and for a sample that has hung to be named.
_GRACE_SECONDS = 60
_NOT_NATIVELY = "If PIL can read this file, pass native=False to the DataLoader, which then runs torchvision itself."


class Session:
    """Attributes:
    registration: None while the epochs have no samples.
    bad_samples: By their index in the data set.
    """

    def __init__(self, registrar: Registrar, options: dict[str, Any], device: str | None) -> None:
        """`options` are those of `Client.loader` that never change."""
        self.pid = os.getpid()
        self.registration: Registration | None = None
        self.bad_samples: dict[int, BadSample] = {}
        self._registrar, self._options, self._device = registrar, options, device
        self._readers: Readers | None = None
        self._latest: Loader | None = None

    def register(self, work: Work) -> None:
        present = self.registration.version if self.registration else None
        self.registration = self._registrar.register(work, present) if work.order.samples else None

    def read(self, registration: Registration, loop: Pass, seed: int) -> "Reading":
        schedule, timeout = loop.schedule, registration.work.timeout
        options = self._options | {"seed": seed, "timeout": timeout + _GRACE_SECONDS if timeout else _BATCH_SECONDS}
        options |= {"rank": schedule.rank, "world_size": schedule.world_size, "epoch_samples": schedule.samples}
        options |= {"batch_size": schedule.batch_size, "last_batch": schedule.last_batch}
        if registration.plan.steps is None:
            options |= {"ragged": True}
        else:
            options |= {"framework": "torch", "device": self._device or "cpu"}
        readers = self._readers
        if not readers or readers.version is not registration.version or readers.options != options:
            self._readers = readers = Readers(registration.version, options)
        self._latest = readers.take()
        return Reading(registration, readers, self._latest, loop, self.bad_samples.setdefault)

    def stats(self) -> dict[str, Any]:
        return self._latest.stats() if self._latest else LoaderStats().totals() | {"skipped": 0}

    def close(self) -> None:
        if self._readers:
            self._readers.close()
        self._readers = None


class Reading:
    """One loop's batches. Its Loader is free for another once it is closed or dropped."""

    def __init__(
        self,
        registration: Registration,
        readers: Readers,
        loader: Loader,
        loop: Pass,
        note_bad: Callable[[int, BadSample], object],
    ) -> None:
        self.close = weakref.finalize(self, _end, readers, loader, loop)
        self._plan, self._loader, self._note_bad = registration.plan, loader, note_bad
        listed = registration.work.order.indices
        self._indices = None if listed is None else np.array(listed)
        self._batches: Iterator[Batch] = loader.loop_from(loop.start, loop.is_chosen)
        self._fetched: Batch | None = None

    def next(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """A batch, its indices in the data set, and its mask. After an error the same batch comes next."""
        try:
            self._fetched = batch = next(self._batches) if self._fetched is None else self._fetched
        except DataError as error:
            raise type(error)(self._explained(str(error))) from None
        value, self._fetched = self._plan.unpack(batch), None
        if not batch.mask.all():
            self._note_bad_samples()
        indices = batch.indices
        return (
            value,
            indices if self._indices is None else np.where(indices < 0, -1, self._indices[indices]),
            batch.mask,
        )

    def _note_bad_samples(self) -> None:
        for sample in self._loader.bad_samples:
            index = sample.index if self._indices is None else int(self._indices[sample.index])
            self._note_bad(index, replace(sample, index=index))
            if self._plan.steps is not None:
                warn_once(f"a file is skipped that could not be decoded natively. {_NOT_NATIVELY}")

    def _explained(self, message: str) -> str:
        if self._indices is not None and (found := re.search(r"\bsample (\d+) \(", message)):
            message += f" That is index {self._indices[int(found[1])]} of the data set."
        return message if self._plan.steps is None else f"{message} {_NOT_NATIVELY}"


def _end(readers: Readers, loader: Loader, loop: Pass) -> None:
    loop.is_over = True
    readers.give_back(loader)
