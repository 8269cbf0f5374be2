"""What the PyTorch and JAX iterators share: DALI's arguments, epochs and resetting."""

import logging
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from feedline._arrays.frameworks import framework_for
from feedline._client import Client
from feedline._core.schema import brief, check_value, refuse_unknown
from feedline._fetch.options import LoaderOptions
from feedline._porting.modules import other_names
from feedline.errors import ArgumentError, DataError, StateError
from feedline.pipeline import Pipeline
from feedline.plugin._dali_attributes import DaliAttributes
from feedline.plugin._epochs import CountedEpochs, Epochs, LastBatchPolicy, PaddedEpochs, SpanningEpochs
from feedline.plugin._feed import Feed, gpu_hints
from feedline.plugin._local_feed import LocalFeed
from feedline.plugin._origin import find_origin
from feedline.plugin._service_feed import ServiceFeed

__all__ = ["LastBatchPolicy"]

if not TYPE_CHECKING:
    __getattr__ = other_names(__name__)

log = logging.getLogger("feedline")

_Step = TypeVar("_Step")
Pipelines = Pipeline | str | Sequence[Pipeline | str]

_SET_BY_THE_ITERATOR = {"device", "framework", "last_batch", "ragged"}
_SERVICE_OPTIONS = {"refresh", "version", *(field.name for field in fields(LoaderOptions))} - _SET_BY_THE_ITERATOR


@dataclass
class EpochOptions:
    """DALI's arguments that say how long an epoch is, and how it begins and ends."""

    size: int
    reader_name: str | None
    auto_reset: str | bool | None
    last_batch_padded: bool
    last_batch_policy: LastBatchPolicy
    prepare_first_batch: bool

    def __post_init__(self) -> None:
        if self.auto_reset not in (True, False, None, "yes", "no"):
            raise ArgumentError(f"'auto_reset' must be True, False, 'yes' or 'no', not {brief(self.auto_reset)}.")
        if not isinstance(self.last_batch_policy, LastBatchPolicy):
            raise ArgumentError(
                "'last_batch_policy' must be FILL, DROP or PARTIAL of the LastBatchPolicy in "
                f"feedline.plugin.base_iterator, not {brief(self.last_batch_policy)}."
            )
        self.size = _check_size(self.size)
        if self.reader_name is not None and (self.size > 0 or self.last_batch_padded):
            raise ArgumentError("'reader_name' already gives 'size' and 'last_batch_padded'. Leave those two out.")


class BaseIterator(DaliAttributes, Generic[_Step]):
    """A subclass says where the outputs go, and gives each step its form.

    Attributes:
        batch_size: The rows in one pipeline's full batch.
        output_map: The outputs' names.
    """

    _framework: ClassVar[str]

    def __init__(
        self,
        pipelines: Sequence[Pipeline | str],
        output_map: Sequence[str],
        epochs: EpochOptions,
        service: str | Client | None,
        options: Mapping[str, Any],
    ) -> None:
        self.output_map: list[str] = check_value("output_map", output_map, "str", many=True)
        if len(set(self.output_map)) != len(self.output_map):
            raise ArgumentError(f"the names in 'output_map' must differ, and they are {brief(self.output_map)}.")
        refuse_unknown("argument", options, _SERVICE_OPTIONS)
        if options and service is None:
            raise ArgumentError(f"'{next(iter(options))}' applies only to a service. Pass service= too.")
        self._auto_reset = epochs.auto_reset in (True, "yes")
        self._feeds: list[Feed] = []
        self._gathered: list[list[Any]] = []  # the next step's batches, as far as they have come
        self._surplus = [0] * len(pipelines)  # batches of the last epoch that each feed must still pass over
        self._unread_ends: set[int] = set()  # feeds whose source may not have reported the last epoch's end yet
        self._step = 0
        self._ended = self._closed = False
        self._lock = threading.RLock()  # for threads that share it
        try:
            for position, pipeline in enumerate(pipelines):
                self._feeds.append(self._open(position, pipeline, service, **options))
            self._check_feeds(epochs.reader_name)
            self.batch_size = self._feeds[0].batch_size
            # A registered name is there to be read an epoch at a time, and its user need not know the reader's name.
            registered = isinstance(pipelines[0], str) and epochs.size < 0 and bool(self._feeds[0].readers)
            self._epochs = self._plan(epochs, by_reader=epochs.reader_name is not None or registered)
            reader, schedules = epochs.reader_name, [feed.schedule for feed in self._feeds]
            padded = epochs.last_batch_padded if reader is None else self._feeds[0].readers[reader]
            self._describe(pipelines, schedules, reader, epochs.last_batch_policy, padded)
            if epochs.prepare_first_batch and not self._gather():
                raise DataError("the pipeline's source ended before its first batch. Check that it has data.")
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        if (length := self._epochs.length) is None:
            raise TypeError("the iterator has no length. Give it 'reader_name' or 'size'.")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        if self._finished:
            self.reset()
        return self

    def __next__(self) -> _Step:
        # With auto_reset only one of several threads would see the epoch end, and the others read on into the next.
        if not self._lock.acquire(blocking=not self._auto_reset):
            raise StateError("two threads are reading from one iterator, which they can share only without auto_reset.")
        try:
            return self._next_step()
        finally:
            self._lock.release()

    def _next_step(self) -> _Step:
        if self._closed:
            raise StateError("the iterator is closed.")
        if self._finished or not self._gather():
            if self._auto_reset:
                self.reset()
            raise StopIteration
        batches = self._gathered
        if self._epochs.steps is not None and self._step + 1 < self._epochs.steps:
            self._require_full(batches)
        if (rows := self._epochs.rows(self._step)) is not None:
            batches = [[output[:count] for output in batch] for batch, count in zip(batches, rows, strict=False)]
        result = self._assemble(batches)
        self._gathered, self._step = [], self._step + 1
        return result

    def next(self) -> _Step:
        """The same as `next(iterator)`."""
        return self.__next__()

    def reset(self) -> None:
        """Go on to the next epoch, if this one has ended."""
        if not self._finished:
            if self._step:
                log.warning("reset() is ignored after step %d, because the epoch has not ended", self._step)
            return
        self._rotate_shards()
        self._next_epoch()

    def _next_epoch(self) -> None:
        self._unread_ends = set(range(len(self._feeds)))
        if self._ended:
            for feed in self._feeds[len(self._gathered) :][:1]:  # the one whose source ended
                feed.restart()
            self._unread_ends.discard(len(self._gathered))
            self._epochs.start_afresh()
        else:
            self._surplus = [self._epochs.surplus] * len(self._feeds)
            self._epochs.advance()
        self._step, self._ended = 0, False

    def close(self) -> None:
        """Give everything back. Batches that are still held stay valid."""
        feeds, self._feeds, self._gathered, self._closed = self._feeds, [], [], True
        for feed in feeds:
            feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise StateError("an iterator cannot be pickled. Create one in each process.")

    def _devices(self, position: int, device_id: int | None, hints: Sequence[bool]) -> list[Any]:
        """Where each output of a pipeline goes: all to one device, or some to "cpu" instead."""
        raise NotImplementedError

    def _assemble(self, batches: list[list[Any]]) -> _Step:
        raise NotImplementedError

    def _open(self, position: int, pipeline: Pipeline | str, service: str | Client | None, /, **options: Any) -> Feed:
        origin = find_origin(pipeline, service, options.pop("version", None), options.pop("refresh", None))
        if isinstance(origin, Pipeline):
            origin.build()
            devices = self._devices(position, origin.device_id, gpu_hints(origin))
            return LocalFeed(origin, self.output_map, [framework_for(self._framework, item) for item in devices])
        if isinstance(pipeline, str):
            devices = self._devices(position, None, gpu_hints(origin.graph))
        else:
            devices = self._devices(position, pipeline.device_id, gpu_hints(pipeline))
            if options.get("rank") is None and options.get("world_size") is None:
                options["world_size"] = 1  # as in DALI, only its own shards divide a Pipeline
        device = next((item for item in devices if item != "cpu"), "cpu")
        on_host = [output for output, item in enumerate(devices) if item != device]
        return ServiceFeed(origin, framework_for(self._framework, device), device, on_host, options)

    def _check_feeds(self, reader_name: str | None) -> None:
        for feed in self._feeds:
            if feed.outputs != len(self.output_map):
                raise ArgumentError(
                    f"the pipeline has {feed.outputs} outputs, and the iterator names {self.output_map}."
                )
            if reader_name is not None:
                refuse_unknown("reader", [reader_name], feed.readers)
        _require_same("batch size", [feed.batch_size for feed in self._feeds])

    def _plan(self, given: EpochOptions, by_reader: bool) -> Epochs:
        size, policy = given.size, given.last_batch_policy
        feeds, first = self._feeds, self._feeds[0].schedule
        parts = first.sharding.num_shards * first.world_size
        least, most = (first.samples or 0) // parts, -(-(first.samples or 0) // parts)
        epochs: Epochs
        # Older scripts give the reader's epoch as a size. Counting would then take padding or the next epoch for it.
        if by_reader or (policy is not LastBatchPolicy.FILL and least <= size / len(feeds) <= most):
            _require_same("number of samples", [feed.schedule.samples for feed in feeds])
            _require_same("num_shards", [feed.schedule.sharding.num_shards for feed in feeds])
            _require_same("stick_to_shard", [feed.schedule.sharding.stick_to_shard for feed in feeds])
            padded = _require_same("pad_last_batch", [any(feed.readers.values()) for feed in feeds])
            if policy is LastBatchPolicy.FILL and not padded:
                return SpanningEpochs(first)
            for feed in feeds:
                feed.pad()
            if size < 0:
                size = least if policy is LastBatchPolicy.DROP else most if padded else most + -most % first.batch_size
            epochs = PaddedEpochs([feed.schedule for feed in feeds], policy, size)
        elif size > 0:
            epochs = CountedEpochs(size, len(feeds), self.batch_size, policy, bool(given.last_batch_padded))
        elif len(feeds) > 1:
            raise ArgumentError("several pipelines need 'reader_name' or 'size', so that their epochs end together.")
        else:
            if policy is not LastBatchPolicy.FILL:
                warnings.warn("'last_batch_policy' has no effect without 'reader_name' or 'size'", stacklevel=4)
            return Epochs()
        if not epochs.steps:
            raise ArgumentError(
                f"an epoch has too few samples ({size}) for one step with batches of {self.batch_size}, so DROP "
                "leaves nothing. Use a smaller batch, or another policy."
            )
        return epochs

    def _require_full(self, batches: list[list[Any]]) -> None:
        for batch in batches:
            if (rows := batch[0].shape[0]) != self.batch_size:
                raise DataError(
                    f"step {self._step} has {rows} samples, and the epoch's length counts on {self.batch_size}. "
                    "Leave out 'size' to read until the source ends."
                )

    @property
    def _finished(self) -> bool:
        return self._ended or self._step == self._epochs.steps

    def _gather(self) -> bool:
        """Get each pipeline's batch for the next step, unless a source has ended. After an error it carries on."""
        while len(self._gathered) < len(self._feeds):
            position = len(self._gathered)
            try:
                batch = self._feeds[position].run()
            except StopIteration:
                if position not in self._unread_ends:
                    self._ended = True
                    return False
                self._unread_ends.remove(position)
                self._feeds[position].restart()
                self._epochs.start_afresh()
                self._surplus[position] = 0
                continue
            if self._surplus[position]:
                self._surplus[position] -= 1
                continue
            self._unread_ends.discard(position)
            self._gathered.append(batch)
        return True


def as_pipelines(pipelines: Any) -> list[Pipeline | str]:
    items = list(pipelines) if isinstance(pipelines, list | tuple) else [pipelines]
    for item in items or [pipelines]:
        if not isinstance(item, Pipeline | str):
            hint = " Call the function to get its Pipeline." if callable(item) else ""
            raise ArgumentError(f"expected a Pipeline, a registered name or a list of them, not {brief(item)}.{hint}")
    return items


def _check_size(size: Any) -> int:
    # Scripts divide an epoch by the number of ranks, and DALI rounds that down.
    whole = check_value("size", int(size) if isinstance(size, float) and abs(size) < 2**63 else size, "int")
    if whole == 0:
        raise ArgumentError("'size' is 0. Pass the samples in an epoch, or 'reader_name' instead.")
    return max(whole, -1)


def _require_same(what: str, values: Sequence[Any]) -> Any:
    if len(set(values)) > 1:
        raise ArgumentError(f"the pipelines of one iterator must have the same {what}, and these have {brief(values)}.")
    return values[0]
