"""`fn.external_source`: data that the caller supplies, to a pipeline in its own process or through a runner."""

import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline._arrays.tensor_list import TensorList
from feedline._core.framework_tensors import as_numpy
from feedline._core.schema import ENUMS, brief, check_value
from feedline._graph.nodes import add_node, caller_location
from feedline.errors import ArgumentError, DataError

# A list of NumPy samples, or one contiguous array, NumPy's or CuPy's, whose first axis counts them.
Samples = Any
Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class SampleInfo:
    """What an `external_source` with `batch=False` is told about the sample it is to return."""

    idx_in_epoch: int
    idx_in_batch: int
    iteration: int
    epoch_idx: int

    @classmethod
    def at(cls, position: int, epoch: int, batch_size: int) -> "SampleInfo":
        return cls(position, position % batch_size, position // batch_size, epoch)


@dataclass(frozen=True)
class BatchInfo:
    """What an `external_source` with `batch_info=True` is told about the batch it is to return."""

    iteration: int
    epoch_idx: int


class SampleType(NamedTuple):
    """What all samples of a batch have in common. A source need not declare any of it."""

    dtype: np.dtype | None
    ndim: int | None
    layout: str


class Source:
    """A user's callable or iterable. Every pipeline that uses it reads it through its own SourceReader."""

    def __init__(self, data: Any, num_outputs: int | None, cycle: Any, batch: bool, batch_info: bool, options: Any):
        self.label = f"fn.external_source ({caller_location()})"
        self.data = data
        self.num_outputs = num_outputs
        self.batch = batch
        self.batch_info = batch_info
        self.no_copy = bool(options.get("no_copy"))
        cycles = {None: "no", False: "no", True: "quiet", "no": "no", "quiet": "quiet", "raise": "raise"}
        if not isinstance(cycle, str | bool | None) or cycle not in cycles:
            raise ArgumentError(f"{self.label}: 'cycle' must be 'no', 'quiet' or 'raise', not {brief(cycle)}.")
        self.cycle = cycles[cycle]
        self.restartable = inspect.isgeneratorfunction(data)
        self.iterated = self.restartable or isinstance(data, Iterable) or not callable(data)
        if self.iterated and not (self.restartable or isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise ArgumentError(f"{self.label}: 'source' must be callable or iterable, not {brief(data)}.")
        if self.cycle != "no" and (not self.iterated or inspect.isgenerator(data)):
            raise ArgumentError(
                f"{self.label}: 'cycle' needs a source that can start again: a collection or a generator function."
            )
        self.takes_argument = not self.iterated and _takes_argument(data)
        # What is told no place keeps one itself, so it cannot be called from several processes.
        self.is_parallel = bool(options.get("parallel")) and self.takes_argument


class SourceReader:
    """Calls a Source in order. StopIteration ends an epoch, and `restart` begins the next."""

    def __init__(self, source: Source, batch_size: int, epoch: int, iteration: int = 0) -> None:
        self._source = source
        self._batch_size = batch_size
        self._iteration = iteration
        self._epoch = epoch
        self._items: Iterator[Any] | None = None

    def restart(self) -> None:
        self._iteration = 0
        self._epoch += 1

    def read(self) -> list[Samples]:
        """The next batch of each output."""
        source, step, size = self._source, self._iteration, self._batch_size
        if source.batch:
            parts = self._split(self._next(BatchInfo(step, self._epoch) if source.batch_info else step))
        else:
            infos = (SampleInfo.at(step * size + row, self._epoch, size) for row in range(size))
            # Copied at once, since a source may reuse its buffer for the next sample.
            rows = [[as_array(part, source.label) for part in self._split(self._next(info))] for info in infos]
            parts = list(zip(*rows, strict=True))
        self._iteration += 1
        return [as_samples(part, source.label, source.no_copy) for part in parts]

    def _split(self, item: Any) -> list[Any]:
        wanted = self._source.num_outputs
        if wanted is None:
            return [item]
        if not isinstance(item, list | tuple) or len(item) != wanted:
            raise DataError(f"{self._source.label}: num_outputs is {wanted}, but the source gave {brief(item)}.")
        return list(item)

    def _next(self, info: Any) -> Any:
        source = self._source
        if not source.iterated:
            return source.data(info) if source.takes_argument else source.data()
        for _ in range(2 if source.cycle == "quiet" else 1):
            if self._items is None:
                self._items = iter(source.data() if source.restartable else source.data)
            try:
                return next(self._items)
            except StopIteration:
                if source.cycle != "no":
                    self._items = None
        raise StopIteration


def _takes_argument(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # built-in functions may have no signature
        return False
    defaults = [p.default for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if any(default is inspect.Parameter.empty for default in defaults):
        return True
    # DALI also fills a lone parameter that has a default. One such as `lambda data=data:` only binds a value.
    return len(defaults) == 1 and isinstance(defaults[0], int | SampleInfo | BatchInfo | None)


class FeedQueue:
    """Batches from `feed_input` that wait for their turn, each with its layout."""

    def __init__(self, repeat_last: bool) -> None:
        self.waiting: deque[tuple[Samples, str | None]] = deque()
        self._repeat_last = repeat_last
        self._last: tuple[Samples, str | None] | None = None

    @property
    def can_repeat(self) -> bool:
        return self._repeat_last and self._last is not None

    def take(self) -> tuple[Samples, str | None]:
        if self.waiting:
            self._last = self.waiting.popleft()
        assert self._last is not None
        return self._last


def as_samples(batch: Any, label: str, no_copy: bool) -> Samples:
    """Copy a batch, given as a sequence of samples or as one array. With `no_copy`, an array stays where it is."""
    if no_copy and _is_usable_in_place(batch):
        if not isinstance(batch, np.ndarray):
            # The engine reads it on streams of its own.
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
        return batch
    if isinstance(batch, list | tuple | TensorList):
        return [as_array(sample, label, row) for row, sample in enumerate(batch)]
    array = as_array(batch, label)
    if array.ndim == 0:
        raise DataError(f"{label}: got the single value {array} for a batch. Give a list, or pass batch=False.")
    return array


def dtypes_and_shapes(samples: Samples) -> list[tuple[np.dtype, Shape]]:
    """The type and shape of each sample of a list, or once for all those of an array."""
    if isinstance(samples, list):
        return [(sample.dtype, sample.shape) for sample in samples]
    return [(samples.dtype, samples.shape[1:])] if len(samples) else []


def check_sample_type(found: Sequence[tuple[np.dtype, Shape]], layout: str | None, declared: SampleType) -> SampleType:
    """Check a batch, and the layout that came with it, against what its source declares."""
    if not found:
        raise DataError("got a batch with no samples.")
    if layout and declared.layout and layout != declared.layout:
        raise DataError(f"was fed the layout {brief(layout)}, but declares {declared.layout!r}.")
    layout = layout or declared.layout
    dtype = found[0][0] if declared.dtype is None else declared.dtype
    ndim = declared.ndim if declared.ndim is not None else len(layout) or len(found[0][1])
    if layout and len(layout) != ndim:
        raise DataError(f"the layout {brief(layout)} does not have {ndim} axes, as 'ndim' says.")
    for row, (own, shape) in enumerate(found):
        if own != dtype or len(shape) != ndim:
            raise DataError(
                f"sample {row} is {own} of shape {shape}; expected {dtype} with {ndim} axes"
                + (f" ({layout})." if layout else ".")
            )
    if not name_of(dtype):
        raise DataError(f"the samples are {dtype}, and must be one of {', '.join(ENUMS['dtype'])}.")
    return SampleType(dtype, ndim, layout)


@functools.cache
def name_of(dtype: np.dtype) -> str | None:
    """None if no batch can have this type. NumPy works a name out in Python, each time."""
    return dtype.name if dtype.name in ENUMS["dtype"] else None


def _is_usable_in_place(batch: Any) -> bool:
    if isinstance(batch, np.ndarray):
        plain = type(batch) in (np.ndarray, np.memmap) and batch.flags.aligned and batch.dtype.isnative
    else:
        plain = isinstance(batch, getattr(sys.modules.get("cupy"), "ndarray", ()))
    return plain and batch.flags.c_contiguous and batch.dtype.kind in "biuf" and batch.shape != ()


def as_array(value: Any, label: str, row: int | None = None, copy: bool = True) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:  # usual, and for each sample
        return np.array(value) if copy else np.asarray(value, order="C")
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(bytes(value), np.uint8)
    value = as_numpy(value)
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        found = "not" if row is None else f"and sample {row} is"
        raise DataError(f"{label}: samples must be arrays of numbers, {found} {brief(value)}.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def external_source(
    source: Callable[..., Any] | Iterable[Any] | None = None,
    num_outputs: int | None = None,
    *,
    cycle: str | bool | None = None,
    batch: bool = True,
    batch_info: bool | None = None,
    layout: Any = None,
    dtype: Any = None,
    ndim: Any = None,
    cuda_stream: Any = None,
    name: str | None = None,
    **options: Any,
) -> Any:
    """Bring the caller's data into the pipeline.

    In this process it comes from `source` or through `Pipeline.feed_input`. A registered pipeline gets it through
    `Client.runner`, or from a `source` that keeps no state, which is sent to the workers.

    Args:
        source: A callable, an iterable or a generator function. A callable may take one argument: the
            iteration number, a `BatchInfo` with `batch_info=True`, or a `SampleInfo` with `batch=False`.
            A lone parameter whose default is None or an integer gets it too.
        num_outputs: The source gives this many outputs at once, and a list of nodes is returned.
            `layout`, `dtype` and `ndim` may then be lists. Outputs beyond the list of layouts have none.
        cycle: At the end of an iterable, "no" stops, "quiet" starts again, and "raise" raises
            StopIteration and starts again after `Pipeline.reset`.
        batch: Whether the source gives whole batches or single samples.
        batch_info: Pass a `BatchInfo` to the callable.
        layout: The names of the samples' axes, such as "HWC".
        dtype: The type that the data must have.
        ndim: The number of axes that the samples must have.
        cuda_stream: Ignored: data on a GPU is copied on the current stream.
        name: The name for `feed_input` and for a runner.
        options: `parallel`, `repeat_last`, `blocking`, `no_copy`, `device`, and DALI's tuning arguments.
    """
    if source is None and (num_outputs is not None or cycle is not None):
        raise ArgumentError(f"fn.external_source ({caller_location()}): 'num_outputs' and 'cycle' need a 'source'.")
    shared = None if source is None else Source(source, num_outputs, cycle, batch, bool(batch_info), options)
    declared = {"layout": layout, "dtype": dtype, "ndim": ndim}
    if num_outputs is None:
        node = add_node("external_source", [], {**declared, **options, "name": name}, shared and (shared, 0))
        node._call.is_fed_samples = batch is False
        return node
    assert shared is not None
    check_value("num_outputs", num_outputs, "int", minimum=1)
    for key, value in declared.items():
        if not isinstance(value, list | tuple):
            declared[key] = [value] * num_outputs
        elif key == "layout" and len(value) < num_outputs:
            declared[key] = [*value, *[None] * (num_outputs - len(value))]
        elif len(value) != num_outputs:
            raise ArgumentError(f"{shared.label}: '{key}' has {len(value)} items for {num_outputs} outputs.")
    return [
        add_node("external_source", [], {key: value[i] for key, value in declared.items()} | options, (shared, i))
        for i in range(num_outputs)
    ]
