"""A Feedline loader in the form that accelerate and the Trainer expect of a prepared one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from accelerate.state import GradientState
from accelerate.utils import send_to_device

from feedline._arrays.batch import Batch
from feedline._core.order import Place
from feedline._loader.loader import Loader
from feedline.errors import ArgumentError, StateError
from feedline.plugin.pytorch import DataLoader


class _NoBatchSampler(ArgumentError, AttributeError):
    """The Trainer only looks whether there is one, while accelerate would read through it."""


class PreparedLoader:
    """Places batches, and tells accelerate where an epoch ends. Its other attributes are the loader's.

    Attributes:
        convert: What each batch goes through before it is placed.
    """

    def __init__(self, loader: Loader | DataLoader, device: Any, non_blocking: bool) -> None:
        self.loader = loader
        self.convert: Callable[[Any, Pass], Any] = lambda batch, _: batch
        self._device, self._non_blocking = device, non_blocking
        self._loaded: Place | None = None  # of a checkpoint that no batch has followed yet

    def __getattr__(self, name: str) -> Any:
        if name == "batch_sampler":
            raise _NoBatchSampler(
                "a Feedline loader has no batch_sampler. To skip batches, call accelerator.skip_first_batches, or "
                "import that function from feedline.plugin.huggingface."
            )
        return getattr(object.__getattribute__(self, "loader"), name)

    @property
    def dataset(self) -> Any:
        """For a pipeline it is the indices, which have the right length."""
        if isinstance(self.loader, DataLoader):
            return self.loader.dataset
        samples = self.loader._share.schedule.samples
        return None if samples is None else range(samples)

    @property
    def total_batch_size(self) -> int:
        return (self.loader.batch_size or 1) * self.loader.world_size

    @property
    def last_batch(self) -> str:
        if isinstance(self.loader, DataLoader):
            return "drop" if self.loader.drop_last else "partial"
        return self.loader._share.schedule.last_batch

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "Pass":
        if hasattr(self.dataset, "set_epoch"):  # as accelerate tells a data set its epoch
            self.dataset.set_epoch(self.place().epoch)
        return Pass(self, iter(self.loader))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._loaded = self.place()

    def place(self) -> Place:
        state = self.loader.state_dict()
        return Place(state["epoch"], state["offset"])

    def after(self, batches: int) -> Iterator[Any]:
        """The loader's epoch without its first batches, which are never computed."""
        if self.dataset is not None and batches >= len(self):
            return iter(())
        start, offset = self.place(), batches * self.total_batch_size
        if batches and start != self._loaded:
            self.loader.load_state_dict(self.loader.state_dict() | {"offset": offset})
        elif batches and offset != start.offset:
            raise StateError(
                f"the checkpoint goes on after {start.offset} samples of epoch {start.epoch}, but skipping {batches} "
                f"batches would go on after {offset}. Leave out skip_first_batches: the loader is in place already."
            )
        return iter(self)

    def deliver(self, batch: Any, current: "Pass") -> Any:
        self._loaded = None
        batch = self.convert(batch, current)
        return batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)


class SkippingLoader:
    """What `skip_first_batches` gives."""

    def __init__(self, prepared: PreparedLoader, batches: int) -> None:
        self._prepared, self._batches = prepared, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_prepared"), name)

    def __len__(self) -> int:
        return max(0, len(self._prepared) - self._batches)

    def __iter__(self) -> Iterator[Any]:
        return self._prepared.after(self._batches)


class Pass(Iterator[Any]):
    """One `for`. It is accelerate's active loader from its first batch until it ends or is dropped.

    It is no generator, because one that has raised would next report the end of the epoch.

    Attributes:
        indices, mask: The latest batch's.
        weight: The factor on that batch's loss.
        is_trainers: Whether the Trainer reads it, which takes all the batches of an optimizer step first.
        waiting: How many of the latest batches, taken one after another, have had no backward pass.
    """

    remainder = -1  # accelerate then cuts nothing from what it gathers

    def __init__(self, prepared: PreparedLoader, batches: Iterator[Any]) -> None:
        self._state: GradientState | None = None
        self.prepared, self._batches = prepared, batches
        self.end_of_dataloader = self.is_trainers = self._had_backward = False
        self.indices, self.mask = np.empty(0, np.int64), np.empty(0, np.bool_)
        self.weight, self.waiting = 1.0, 0

    @classmethod
    def active(cls) -> Self | None:
        found = GradientState().active_dataloader
        return found if isinstance(found, cls) else None

    @property
    def is_padding(self) -> bool:
        """Whether the epoch's last step has no sample for this rank."""
        return bool((self.indices < 0).all())

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._leave()
            raise
        if self._state is None:
            self._state = GradientState()
            self._state._add_dataloader(self)
        rows: Any = batch if isinstance(batch, Batch) else self.prepared.loader
        self.indices, self.mask = np.asarray(rows.indices), np.asarray(rows.mask)
        self.end_of_dataloader = self.prepared.place().offset == 0
        self.weight = 0.0 if self.is_padding else 1.0
        self.waiting, self._had_backward = 1 if self._had_backward else self.waiting + 1, False
        return self.prepared.deliver(batch, self)

    def note_backward(self) -> None:
        self.waiting, self._had_backward = self.waiting - 1, True

    def __del__(self) -> None:
        self._leave()

    def _leave(self) -> None:
        state, self._state = self._state, None
        if state is not None and state.initialized:
            # The garbage collector may have cleared accelerate's weak reference, which would hide an outer loop.
            others = [other for other in state.dataloader_references if other is not None and other is not self]
            state.dataloader_references = [None, *others]
