"""What the PyTorch and JAX iterators share: DALI's arguments, epochs and resetting."""

import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from feedline._arrays.frameworks import framework_for
from feedline._arrays.unpack import output_positions
from feedline._client import Client
from feedline._core.run_checkpoint import START, Mark, RunCheckpoint
from feedline._core.schema import brief, check_value, refuse_unknown
from feedline._fetch.options import LoaderOptions
from feedline._porting.modules import other_names
from feedline.errors import ArgumentError, DataError, StateError
from feedline.pipeline import Pipeline
from feedline.plugin._dali_attributes import DaliAttributes
from feedline.plugin._epochs import CountedEpochs, Epochs, LastBatchPolicy, PaddedEpochs, SpanningEpochs
from feedline.plugin._feed import Feed, gpu_hints, led_by
from feedline.plugin._local_feed import LocalFeed
from feedline.plugin._origin import find_origin
from feedline.plugin._service_feed import ServiceFeed

__all__ = ["LastBatchPolicy"]

if not TYPE_CHECKING:
    __getattr__ = other_names(__name__)

log = logging.getLogger("feedline")

_Step = TypeVar("_Step")
Pipelines = Pipeline | str | Sequence[Pipeline | str]

_SET_BY_THE_ITERATOR = {"device", "framework", "last_batch", "ragged", "strings"}
_SERVICE_OPTIONS = {
    "checkpoints",
    "refresh",
    "version",
    *(field.name for field in fields(LoaderOptions)),
} - _SET_BY_THE_ITERATOR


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
    _ragged: Collection[int] = ()  # the outputs that come as lists of samples
    _strings: Any = ()  # and as lists of `str`, by their keys or positions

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
        self._strings = output_positions(self._strings, self.output_map, "strings")
        refuse_unknown("argument", options, _SERVICE_OPTIONS)
        if options and service is None:
            raise ArgumentError(f"'{next(iter(options))}' applies only to a service. Pass service= too.")
        self._auto_reset = epochs.auto_reset in (True, "yes")
        self._feeds: list[Feed] = []
        self._gathered: list[list[Any]] = []  # the next step's batches, as far as they have come
        self._marks: dict[int, Mark] = {}  # where each of those began
        self._surplus = [0] * len(pipelines)  # batches of the last epoch that each feed must still pass over
        self._unread_ends: set[int] = set()  # feeds whose source may not have reported the last epoch's end yet
        self._step = 0
        self._ended = self._closed = False
        self._lock = threading.RLock()  # for threads that share it
        options = dict(options)
        saved = _resumed_by(pipelines, options.pop("checkpoints", None))
        try:
            for position, pipeline in enumerate(pipelines):
                led = led_by(pipeline, epochs.reader_name) if isinstance(pipeline, Pipeline) else pipeline
                self._feeds.append(self._open(position, led, saved[position], service, **options))
            self._check_feeds(epochs.reader_name)
            self.batch_size = self._feeds[0].batch_size
            # A registered name is there to be read an epoch at a time, and its user need not know the reader's name.
            registered = isinstance(pipelines[0], str) and epochs.size < 0 and bool(self._feeds[0].readers)
            self._epochs = self._plan(epochs, by_reader=epochs.reader_name is not None or registered)
            reader, schedules = epochs.reader_name, [feed.schedule for feed in self._feeds]
            padded = epochs.last_batch_padded if reader is None else self._feeds[0].readers[reader]
            self._describe(pipelines, schedules, reader, epochs.last_batch_policy, padded)
            self._counting = [bool(self._epochs.steps), epochs.size, epochs.last_batch_policy.name, bool(padded)]
            is_resumed = self._resume()
            for position, pipeline in enumerate(pipelines):
                if isinstance(pipeline, Pipeline):
                    pipeline._ask_iterator = _asking(weakref.ref(self), position)
            if epochs.prepare_first_batch and not (self._finished or self._gather() or is_resumed):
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

    def checkpoints(self) -> list[bytes]:
        """One for each pipeline. An iterator like this one, on pipelines with these, goes on at the next step."""
        with self._lock:
            if self._closed:
                raise StateError("the iterator is closed. Take its checkpoints before that.")
            shared = {"counting": self._counting, "progress": self._epochs.progress, "step": self._step}
            states = []
            for position, feed in enumerate(self._feeds):
                own = {"surplus": self._surplus[position], "unread_end": position in self._unread_ends}
                own |= {"shard": int(self._shards_id[position])}
                mark = self._marks[position] if position < len(self._gathered) else feed.mark
                states.append(replace(feed.checkpoint(mark), iterator=shared | own).to_bytes())
            return states

    def _resume(self) -> bool:
        """Count on from the pipelines' checkpoints, if they have any. The end of a source shows again by itself."""
        saved = [feed.resumed for feed in self._feeds]
        if not any(saved):
            return False
        states = [one.iterator for one in saved if one and one.iterator]
        if not states and (self._epochs.steps is None or all(feed.mark == START for feed in self._feeds)):
            return True
        if len(states) < len(saved) or len({(state["progress"], state["step"]) for state in states}) > 1:
            raise StateError(
                "to know where its epochs end, an iterator needs the checkpoints of one call of an iterator's "
                "checkpoints(), one for each pipeline."
            )
        if states[0]["counting"] != self._counting:
            raise StateError(
                "the checkpoint is from an iterator of another 'size', 'reader_name', 'last_batch_policy' or padding. "
                "Create this one with the same arguments."
            )
        self._epochs.resume(states[0]["progress"])
        self._step, self._surplus = states[0]["step"], [state["surplus"] for state in states]
        self._unread_ends = {position for position, state in enumerate(states) if state["unread_end"]}
        self._shards_id[:] = [state["shard"] for state in states]
        return True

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

    def _state_for_code(self) -> dict[str, Any]:
        """A subclass's method may be a pipeline's function. It is sent with a closed copy that has its attributes."""
        return vars(self) | {"_feeds": [], "_gathered": [], "_closed": True}

    def _devices(self, position: int, device_id: int | None, hints: Sequence[bool]) -> list[Any]:
        """Where each output of a pipeline goes: all to one device, or some to "cpu" instead."""
        raise NotImplementedError

    def _assemble(self, batches: list[list[Any]]) -> _Step:
        raise NotImplementedError

    def _open(
        self,
        position: int,
        pipeline: Pipeline | str,
        saved: RunCheckpoint | None,
        service: str | Client | None,
        /,
        **options: Any,
    ) -> Feed:
        given = pipeline if isinstance(pipeline, Pipeline) else None
        wanted = given._without_checkpoint() if given and saved and service is not None else pipeline
        origin = find_origin(wanted, service, options.pop("version", None), options.pop("refresh", None))
        if isinstance(origin, Pipeline):
            origin.build()
            devices = self._devices(position, origin.device_id, gpu_hints(origin))
            places = [framework_for(self._framework, item) for item in devices]
            return LocalFeed(origin, self.output_map, places, self._ragged, self._strings)
        if isinstance(pipeline, str):
            devices = self._devices(position, None, gpu_hints(origin.graph))
        else:
            devices = self._devices(position, pipeline.device_id, gpu_hints(pipeline))
            if options.get("rank") is None and options.get("world_size") is None:
                options["world_size"] = 1  # as in DALI, only its own shards divide a Pipeline
        device = next((item for item in devices if item != "cpu"), "cpu")
        on_host = [output for output, item in enumerate(devices) if item != device]
        options["ragged"] = [output for output in self._ragged if output < len(devices)]
        options["strings"] = [output for output in self._strings if output < len(devices)]
        return ServiceFeed(origin, given, saved, framework_for(self._framework, device), device, on_host, options)

    def _check_feeds(self, reader_name: str | None) -> None:
        for feed in self._feeds:
            if feed.outputs != len(self.output_map):
                raise ArgumentError(
                    f"the pipeline has {feed.outputs} outputs, and the iterator names {self.output_map}."
                )
            if reader_name in feed.independent:
                raise ArgumentError(
                    f"'reader_name' is '{reader_name}', which goes round on its own, since another reader makes the "
                    "epochs. Give it leads=True, and not independent=True."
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
            if (rows := len(batch[0])) != self.batch_size:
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
            self._marks[position] = self._feeds[position].mark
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


def _resumed_by(pipelines: Sequence[Pipeline | str], checkpoints: Any) -> list[RunCheckpoint | None]:
    """A Pipeline has its own checkpoint. Those of registered names are given to the iterator."""
    if checkpoints is None:
        return [None if isinstance(pipeline, str) else pipeline._resumed for pipeline in pipelines]
    return list(map(RunCheckpoint.from_bytes, one_each(checkpoints, pipelines)))


def one_each(checkpoints: Any, pipelines: Sequence[object]) -> Sequence[Any]:
    if not isinstance(checkpoints, list | tuple) or len(checkpoints) != len(pipelines):
        raise ArgumentError(f"'checkpoints' must be a list with one for each pipeline, not {brief(checkpoints)}.")
    return checkpoints


def _asking(iterator: "weakref.ref[BaseIterator[Any]]", position: int) -> Callable[[], bytes | None]:
    """An iterator may read a copy of the pipeline, or a service, and then only it knows the place."""
    return lambda: found.checkpoints()[position] if (found := iterator()) and not found._closed else None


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
