"""Where a FeedlineDataset's batches come from: a service, or the engine in this process.

A source is fixed when the dataset is made. Each iterator opens its own cursor on it. A cursor holds its fetcher or
run alone, and their finalizers give everything back when it is dropped.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline._arrays.tensor_list import TensorList
from feedline._arrays.unpack import outputs_of_varying_shape
from feedline._core.order import RowIterator, Sharding
from feedline._fetch.fetcher import Share
from feedline._in_process import InProcessRun
from feedline._loader.progress import Report
from feedline._loader.rank import Rank
from feedline.errors import ArgumentError, DataError
from feedline.pipeline import Pipeline
from feedline.plugin._origin import Registered


class Output(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]  # of one sample


class Part(NamedTuple):
    """A batch. An output is one array, or a list of samples that may differ in shape."""

    outputs: list[Any]
    mask: np.ndarray
    padding: np.ndarray  # a masked row may also be a stand-in


class Source:
    """`open` gives a cursor. That is no generator, because one that has raised would next report the end of the data.

    `report` compares with the other ranks, if there is a way to reach them.
    """

    def __init__(
        self,
        description: Mapping[str, Any],
        graph: Mapping[str, Any],
        open: Callable[[RowIterator], Iterator[Part]],
        report: Callable[[list[Report]], None] = lambda reports: None,
    ) -> None:
        self.open, self.report = open, report
        self.external = bool(description.get("called"))  # an external source decides how long batches and epochs are
        self.batch_size: int = graph["batch_size"]
        self.seed: int = graph["seed"]
        self.samples: int | None = description["samples"]
        self.classes: list[str] = description["classes"]
        self.sharding = Sharding(**description["sharding"])
        self.reader_pads = any((node.get("args") or {}).get("pad_last_batch") for node in graph["nodes"])
        self.outputs = [Output(o["name"], np.dtype(o["dtype"]), tuple(o["shape"])) for o in description["outputs"]]


def open_source(origin: Pipeline | Registered, options: Mapping[str, Any]) -> Source:
    """`options` are a loader's."""
    if isinstance(origin, Registered):
        rank = origin.rank(**options)
        share = rank.join()
        # What cannot work fails here, with its own type of error rather than TensorFlow's.
        rank.fetcher().open(share).close()
        graph = {**origin.graph, "seed": share.seed, "batch_size": share.schedule.batch_size}
        open_cursor = functools.partial(_ServiceCursor, rank, share)
        return Source(share.description, graph, open_cursor, functools.partial(rank.report, share))
    run = origin._built()
    description = run.describe()
    for label in description["fed"]:
        raise ArgumentError(f"{label}: a dataset cannot call feed_input. Give it a 'source', and pass the Pipeline.")
    graph = origin.to_dict() | {"seed": origin.seed}
    if description["called"]:
        return _external_source(run, description, graph)
    return Source(description, graph, functools.partial(_LocalCursor, run))


class _ServiceCursor(Iterator[Part]):
    def __init__(self, rank: Rank, share: Share, order: RowIterator) -> None:
        self._fetcher = rank.fetcher(ragged=outputs_of_varying_shape(share.description)).open(share)
        self._order = order

    def __next__(self) -> Part:
        if self._order.has_ended():
            self._fetcher.close()
            raise StopIteration
        batch = self._fetcher.fetch(self._order.ahead())
        next(self._order)
        return Part(list(batch), batch.mask, batch.indices < 0)


class _LocalCursor(Iterator[Part]):
    """The batches that a loader would give. As there, a batch that failed is the next to be tried."""

    def __init__(self, template: InProcessRun, order: RowIterator) -> None:
        self._template, self._order = template, order
        self._run: InProcessRun | None = None

    def __next__(self) -> Part:
        if self._order.has_ended():
            raise StopIteration
        run, self._run = self._run or self._template.again(self._order.place.epoch, self._order.ahead()), None
        outputs = run.run()
        self._run, rows = run, next(self._order)
        mask = np.arange(rows.size) < rows.size - rows.padding
        return Part(list(map(_on_host, outputs)), mask, ~mask)


def _external_source(run: InProcessRun, description: Mapping[str, Any], graph: Mapping[str, Any]) -> Source:
    """Only data shows the outputs' types, so the first batch is made at once, and kept for the first iterator."""
    label, begun = description["called"][0], run.again(0)
    try:
        outputs = begun.run()
    except StopIteration:
        raise DataError(f"{label}: the source gave no batch at all.") from None
    unread = [(begun, _whole(outputs))]

    def open_cursor(order: RowIterator) -> Iterator[Part]:
        kept = unread.pop() if unread else None
        own, first = kept if kept and order.place.epoch == 0 else (run.again(order.place.epoch), None)
        return _ExternalCursor(own, first, order, label)

    found = [
        {"name": name, "dtype": output.at(0).dtype, "shape": [None] * output.at(0).ndim}
        for name, output in zip(description["output_names"], outputs, strict=True)
    ]
    return Source({**description, "outputs": description["outputs"] or found}, graph, open_cursor)


class _ExternalCursor(Iterator[Part]):
    """An epoch ends when a source raises StopIteration."""

    def __init__(self, run: InProcessRun, first: Part | None, order: RowIterator, label: str) -> None:
        self._run, self._first, self._label = run, first, label
        self._epoch, self._end_epoch = order.place.epoch, order.end_epoch
        self._epoch_is_empty = first is None

    def __next__(self) -> Part:
        part, self._first = self._first, None
        while part is None:
            try:
                part, self._epoch_is_empty = _whole(self._run.run()), False
            except StopIteration:
                if self._epoch_is_empty:
                    raise DataError(
                        f"{self._label}: the source has ended and does not start again. "
                        "Give it cycle='raise', or give the dataset epochs=1 and iterate once."
                    ) from None
                if self._epoch + 1 == self._end_epoch:
                    raise
                self._epoch, self._epoch_is_empty = self._epoch + 1, True
                self._run.reset()
        return part


def _whole(outputs: tuple[TensorList, ...]) -> Part:
    mask = np.ones(len(outputs[0]), np.bool_)
    return Part(list(map(_on_host, outputs)), mask, ~mask)


def _on_host(output: TensorList) -> Any:
    return output.as_array() if output.is_dense_tensor() else list(output)
