"""Makes a whole batch of a PyTorch data set, as a process of PyTorch's DataLoader does."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from feedline._code.encoding import Joined, Stacked, encode
from feedline.errors import ArgumentError, DataError
from feedline_server.user_code.calls import ALL_ROWS, COLLATING, Call, Request
from feedline_server.user_code.faults import described

# Smaller samples are stacked sooner than they are written one by one.
_LARGE_BYTES = 1 << 14


@dataclass
class CollatingCall(Call):
    """Its one row holds the encoded batch."""

    def __post_init__(self) -> None:
        self._parts_sent, self.code = self.code, self.code["dataset"]
        self._data = importlib.import_module("torch.utils.data")
        self._takes_lists = self._parts_sent["is_batched"] and self._has_own_getitems(self.code)
        self._worker_info: object = None
        super().__post_init__()

    def start_process(self, number: int, processes: int) -> None:
        dataset = self._parts_sent.get("whole", self.code)
        self._worker_info = SimpleNamespace(id=number, num_workers=processes, seed=0, dataset=dataset)
        if start := self._parts_sent["worker_init_fn"]:
            try:
                with self._as_a_worker():
                    start(number)
            except (Exception, SystemExit) as error:
                raise ArgumentError(f"worker_init_fn {described(error, self.module)}") from None

    def rows(self, request: Request) -> list[Any]:
        with self._as_a_worker():
            samples = self._all_at_once(request)
            if samples is None:
                samples = [self.sample(request, row) for row in range(len(request))]
        if request.is_trial:
            return [[Joined([])]]
        try:
            # Not the first sample's key itself, whose draws it would repeat.
            batch = self.context.run(COLLATING, request.keys[0] ^ 0x5555555555555555, lambda: self._collated(samples))
        except (Exception, SystemExit) as error:
            first = request.indices[0]
            raise DataError(f"collating the batch with sample {first} {described(error, self.module)}") from None
        try:
            return [[Joined(encode(batch))]]
        except DataError as error:
            raise DataError(f"a batch cannot be sent to the trainer: {error}") from None

    def _has_own_getitems(self, dataset: Any) -> bool:
        while getattr(type(dataset), "__getitems__", None) is self._data.Subset.__getitems__:
            dataset = dataset.dataset
        return callable(getattr(dataset, "__getitems__", None))

    def _all_at_once(self, request: Request) -> Any:
        """By `__getitems__`, unless that fails or takes random numbers, which would then depend on the batch size."""
        if not self._takes_lists or request.one_by_one:
            return None
        try:
            call = functools.partial(self.code.__getitems__, list(request.indices))
            samples = self.context.run(ALL_ROWS, request.keys[0], call)
        except (Exception, SystemExit):
            return None
        self._takes_lists = not self.context.has_drawn(request.keys[0])
        return samples if self._takes_lists else None

    def _collated(self, samples: Any) -> Any:
        collate, data = self._parts_sent["collate_fn"], self._data
        if not self._parts_sent["is_batched"]:
            return (collate or data.default_convert)(samples[0])
        if collate not in (None, data.default_collate):
            return collate(samples)
        rules = importlib.import_module("torch.utils.data._utils.collate")
        tensor = importlib.import_module("torch").Tensor
        stack = functools.partial(_stack_later, rules.default_collate_fn_map[tensor], tensor)
        return rules.collate(samples, collate_fn_map=rules.default_collate_fn_map | {tensor: stack})

    @contextlib.contextmanager
    def _as_a_worker(self) -> Iterator[None]:
        """For `get_worker_info`. Not while collating, which would then allocate in /dev/shm."""
        state = vars(importlib.import_module("torch.utils.data._utils.worker"))
        state["_worker_info"] = self._worker_info
        try:
            yield
        finally:
            state["_worker_info"] = None


def _stack_later(stack: Any, tensor_type: Any, tensors: Any, **options: Any) -> Any:
    """Large samples are written straight into shared memory, which saves a copy of the batch."""
    first = tensors[0]
    are_alike = all(
        type(one) is tensor_type and (one.dtype, one.shape) == (first.dtype, first.shape) for one in tensors
    )
    is_large = are_alike and not first.is_sparse and first.nbytes >= _LARGE_BYTES
    return Stacked(tensors) if is_large else stack(tensors, **options)
