"""An `external_source`'s source as a function of epoch and position, so that any process can be asked for any sample.

It is tried here on copies, which leaves the user's object, and the random generators, as they were.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._code.bundle import Bundle
from feedline._code.seeding import seeded
from feedline._graph.external_source import BatchInfo, SampleInfo, Source, as_array
from feedline._graph.user_code import path_of
from feedline.errors import ArgumentError, StateError

# A source that has not stopped by then never does.
_ENDLESS = 1 << 32
_HAS_A_PLACE = "a generator or an iterator remembers its place"
HOW_TO_BE_PURE = """Any worker may be asked for any sample, in any order. Use a callable that takes a SampleInfo:
    def source(info):
        if info.idx_in_epoch >= len(files):
            raise StopIteration
        order = np.random.default_rng(info.epoch_idx).permutation(len(files))
        return np.fromfile(files[order[info.idx_in_epoch]], np.uint8)
    jpegs = fn.external_source(source, batch=False)
Or use fn.readers.dataset, or run the pipeline without a service. docs/guides/custom-code.md has the rules."""

_Function = Callable[[Any], Any]


class ServedSource(NamedTuple):
    bundle: Bundle  # of a function of a SampleInfo, or of a BatchInfo
    path: str
    samples: int | None  # in an epoch, if epochs end
    is_by_epochs: bool


class _Result(NamedTuple):
    digest: str  # or the name of an exception
    rows: int | None = None  # of a batch

    @property
    def is_end(self) -> bool:
        return self.digest == StopIteration.__name__


def served(source: Source, batch_size: int) -> ServedSource:
    """Raises ArgumentError for a source that keeps state."""
    function, what = _as_function(source), f"the source of {source.label}"
    bundle = Bundle(function, what)
    if source.restartable and _Trial(source, function, bundle, batch_size)(0, 0).digest == StateError.__name__:
        raise _keeps_state(source, _HAS_A_PLACE)
    if (pure := pure_form(source, function, bundle, batch_size)) is None:
        raise _keeps_state(source, "copies of it give other data for one position when they are called in other orders")
    trial = _Trial(source, pure, bundle, batch_size)
    before = [trial(1, index) for index in (0, 1)]
    samples = _epoch_samples(source, trial, batch_size)
    if [trial(1, index) for index in (0, 1)] != before:
        raise _keeps_state(source, "it gives other data for one position once it has been called for an epoch's end")
    path = path_of(source.data) if callable(source.data) else f"builtins:<{type(source.data).__name__}>"
    return ServedSource(bundle if pure is function else Bundle(pure, what), path, samples, pure is not function)


def pure_form(source: Source, function: _Function, bundle: Bundle, batch_size: int) -> _Function | None:
    """`function` or a stand-in whose results do not depend on the order of calls, or None. `bundle` holds it."""
    from feedline._code.by_epochs import ByEpochs  # needs cloudpickle, of which the bundle has made sure

    second_batch = 2 if source.batch else max(batch_size, 2)
    places = [(epoch, index) for epoch in (0, 1) for index in (0, 1, second_batch, second_batch + 1)]

    def results(candidate: _Function, order: Iterable[tuple[int, int]]) -> dict[tuple[int, int], _Result]:
        trial = _Trial(source, candidate, bundle, batch_size)
        return {place: trial(*place) for place in order}

    _Trial(source, function, bundle, batch_size)(0, 0)  # it may import a library, whose generator is then seeded too
    if results(function, places) == results(function, reversed(places)):
        return function
    by_epochs = ByEpochs(function)
    return by_epochs if results(by_epochs, places) == results(by_epochs, reversed(places)) else None


class _Trial:
    """Calls one copy, with the random generators seeded for each call as they are in a pool."""

    def __init__(self, source: Source, function: _Function, bundle: Bundle, batch_size: int) -> None:
        from feedline._code.unpickling import copy_of

        self._source, self._batch_size = source, batch_size
        try:
            self._function, held = copy_of(function)
        except Exception as error:
            raise ArgumentError(
                f"{source.label}: its source is tried on a copy, and unpickling that here raised {error!r}. Open files "
                "and connections when the first sample needs them."
            ) from error
        self._generators = [*held, *bundle.module_generators]

    def __call__(self, epoch: int, index: int) -> _Result:
        """`index` counts batches, for a source of those."""
        source = self._source
        info = BatchInfo(index, epoch) if source.batch else SampleInfo.at(index, epoch, self._batch_size)
        try:
            with seeded(epoch << 40 | index, self._generators):
                result = self._function(info)
            parts = result if source.num_outputs else [result]
            digest = hashlib.sha256()
            for sample in (sample for part in parts for sample in (part if source.batch else [part])):
                array = as_array(sample, source.label)
                digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
            return _Result(digest.hexdigest(), len(parts[0]) if source.batch else None)
        except Exception as error:  # that sample's own, which a worker will report
            return _Result(StopIteration.__name__ if isinstance(error, StopIteration) else type(error).__name__)


def _keeps_state(source: Source, sign: str) -> ArgumentError:
    return ArgumentError(f"{source.label}: its source keeps state, so it cannot be served: {sign}. {HOW_TO_BE_PURE}")


def _as_function(source: Source) -> _Function:
    """What is returned is pickled by value, so it holds no more than it needs."""
    data, place, wraps = source.data, "iteration" if source.batch else "idx_in_epoch", source.cycle == "quiet"
    if source.takes_argument:
        return (lambda info: data(info.iteration)) if source.batch and not source.batch_info else data
    if not source.iterated:
        raise _keeps_state(source, "it takes no argument, so nothing tells it which data is wanted")
    if source.restartable and wraps:
        return _only_item(data)
    if not _is_collection(data):
        raise _keeps_state(source, _HAS_A_PLACE)
    if not (count := len(data)):
        raise ArgumentError(f"{source.label}: its source is empty.")

    def item(info: Any) -> Any:
        if (index := getattr(info, place)) >= count and not wraps:
            raise StopIteration
        return data[index % count]

    return item


def _only_item(generate: Callable[[], Iterable[Any]]) -> _Function:
    """A generator that yields once and is then started again, as one of random masks may be, has no place to keep."""

    def item(_: Any) -> Any:
        items = list(itertools.islice(generate(), 2))
        if len(items) > 1:
            raise StateError("the generator yields more than once")
        return items[0]

    return item


def _is_collection(data: Any) -> bool:
    is_indexed = isinstance(data, Sequence | np.ndarray) or hasattr(data, "detach") or not isinstance(data, Iterable)
    return is_indexed and hasattr(data, "__len__")


def _epoch_samples(source: Source, trial: _Trial, batch_size: int) -> int | None:
    """From the first position at which it raises StopIteration, found by bisection."""
    low, high = -1, 0
    while not (result := trial(0, high)).is_end:
        if result.rows not in (None, batch_size) and (result.rows > batch_size or not trial(0, high + 1).is_end):
            raise ArgumentError(
                f"{source.label}: its batch {high} has {result.rows} samples. On a service every batch must have the "
                f"pipeline's batch_size, {batch_size}, and only an epoch's last may have fewer. Give the pipeline the "
                "batch_size that the source's batches have, or run it in-process."
            )
        if high > _ENDLESS:
            return None
        low, high = high, 2 * high + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if trial(0, middle).is_end else (middle, high)
    if not high:
        raise ArgumentError(f"{source.label}: it raises StopIteration for its first sample.")
    samples = low * batch_size + (trial(0, low).rows or batch_size) if source.batch else high
    if trial(1, low).is_end or not trial(1, high).is_end:
        raise ArgumentError(f"{source.label}: its second epoch is not {samples:,} samples long, as the first is.")
    return samples
