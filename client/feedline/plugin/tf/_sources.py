"""Where a FeedlineDataset's batches come from: a service, or the engine in this process.

A source is fixed when the dataset is made. Each iterator opens its own cursor on it. A cursor holds its fetcher or
run alone, and their finalizers give everything back when it is dropped.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline._arrays.tensor_list import TensorList
from feedline._arrays.unpack import outputs_of_varying_shape
from feedline._core.order import RowIterator, Sharding
from feedline._fetch.fetcher import Share
from feedline._in_process import InProcessRun
from feedline._loader.progress import Report
from feedline._loader.rank import Rank
from feedline._runner.runner import Runner
from feedline._service.readiness import wait_until_ready
from feedline.errors import DataError
from feedline.pipeline import Pipeline
from feedline.plugin._origin import Registered
from feedline.plugin.tf._inputs import Input, Inputs, Placeholder


class Output(NamedTuple):
    """Its type and shape are None if they depend on inputs that have not been seen."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | None, ...] | None  # of one sample


class Part(NamedTuple):
    """A batch. An output is one array, or a list of samples that may differ in shape."""

    outputs: list[Any]
    mask: np.ndarray
    padding: np.ndarray  # a masked row may also be a stand-in


class Cursor(Protocol):
    """No generator, because one that has raised would next report the end of the data."""

    def take(self, fed: Mapping[str, Any]) -> Part:
        """`fed` has the samples of each input dataset. Raises StopIteration after the last batch."""


class Source:
    """`report` compares with the other ranks, if there is a way to reach them."""

    def __init__(
        self,
        description: Mapping[str, Any],
        graph: Mapping[str, Any],
        inputs: Inputs,
        open: Callable[[RowIterator], Cursor],
        report: Callable[[list[Report]], None] = lambda reports: None,
    ) -> None:
        self.inputs, self.open, self.report = inputs, open, report
        self.external = bool(inputs or description.get("called"))  # then the data decides batches and epochs
        self.batch_size: int = graph["batch_size"]
        self.seed: int = graph["seed"]
        self.is_seed_fresh: bool = graph.get("is_seed_fresh", False)
        self.digest: str = description["digest"]
        self.origin = "a pipeline in its own process"
        if "version" in description:
            self.origin = f"'{description['name']}' with version='{description['version']}'"
        self.samples: int | None = description["samples"]
        self.classes: list[str] = description["classes"]
        self.sharding = Sharding(**description["sharding"])
        self.reader_pads = any((node.get("args") or {}).get("pad_last_batch") for node in graph["nodes"])
        # On a service, an external source that ends has become a reader.
        self.reads_a_source = any(
            node["op"] == "readers.dataset" and {"sample_info", "batch_info"} & node["args"].keys()
            for node in graph["nodes"]
        )
        self.outputs = list(map(_output, description["outputs"] or ({"name": n} for n in description["output_names"])))


def _output(described: Mapping[str, Any]) -> Output:
    dtype, shape = described.get("dtype"), described.get("shape")
    return Output(
        described["name"], None if dtype is None else np.dtype(dtype), None if shape is None else tuple(shape)
    )


def open_source(
    origin: Pipeline | Registered, options: Mapping[str, Any], given: Mapping[str, Input], fed_samples: Collection[Any]
) -> Source:
    """`options` are a loader's. `fed_samples` names the external sources that have batch=False."""
    if isinstance(origin, Registered):
        return _served(origin, options, given, fed_samples)
    run = origin._built()
    description = run.describe() | {"digest": run.digest()}
    graph = origin.to_dict() | {"seed": origin.seed, "is_seed_fresh": origin._given_seed is None}
    placeholders = [
        Placeholder(op.node.name, op.node.label, op.layout, op.node.name in fed_samples)
        for op in run._fed_nodes.values()
    ]
    inputs = Inputs(given, placeholders)
    if inputs:
        label = next(iter(description["called"]), "")
        return Source(
            description,
            graph,
            inputs,
            lambda order: _ExternalCursor(run.again(order.place.epoch), None, order, label, inputs),
        )
    if description["called"]:
        return _external_source(run, description, graph, inputs)
    return Source(description, graph, inputs, functools.partial(_LocalCursor, run))


def _served(
    origin: Registered, options: Mapping[str, Any], given: Mapping[str, Input], fed_samples: Collection[Any]
) -> Source:
    description = wait_until_ready(origin.client._control, origin.name, origin.wanted, origin.client._control.timeout)
    placeholders = [
        Placeholder(each["name"], f"input '{each['name']}'", each["layout"], each["name"] in fed_samples)
        for each in description.get("inputs") or ()
    ]
    if inputs := Inputs(given, placeholders):
        version, layouts = description["version"], inputs.layouts
        runner = functools.partial(origin.client.runner, origin.name, version=version, layouts=layouts, ragged=True)
        runner().close()  # what cannot work fails here
        own = {key: description[key] if options.get(key) is None else options[key] for key in ("batch_size", "seed")}
        return Source(description, {**origin.graph, **own}, inputs, lambda order: _RunnerCursor(runner(), order))
    rank = origin.rank(**options)
    share = rank.join()
    # What cannot work fails here, with its own type of error rather than TensorFlow's.
    rank.fetcher().open(share).close()
    graph = {**origin.graph, "seed": share.seed, "batch_size": share.schedule.batch_size}
    open_cursor = functools.partial(_ServiceCursor, rank, share)
    return Source(share.description, graph, inputs, open_cursor, functools.partial(rank.report, share))


class _RunnerCursor:
    def __init__(self, runner: Runner, order: RowIterator) -> None:
        self._runner, self._order, self._position = runner, order, 0

    def take(self, fed: Mapping[str, Any]) -> Part:
        batch = self._runner(fed, seed=self._order.seed, epoch=self._order.place.epoch, position=self._position)
        self._position += len(batch.mask)
        return Part(list(batch), batch.mask, ~batch.mask)


class _ServiceCursor:
    def __init__(self, rank: Rank, share: Share, order: RowIterator) -> None:
        self._fetcher = rank.fetcher(ragged=outputs_of_varying_shape(share.description)).open(share)
        self._order = order

    def take(self, fed: Mapping[str, Any]) -> Part:
        if self._order.has_ended():
            self._fetcher.close()
            raise StopIteration
        batch = self._fetcher.fetch(self._order.ahead())
        next(self._order)
        return Part(list(batch), batch.mask, batch.indices < 0)


class _LocalCursor:
    """The batches that a loader would give. As there, a batch that failed is the next to be tried."""

    def __init__(self, template: InProcessRun, order: RowIterator) -> None:
        self._template, self._order = template, order
        self._run: InProcessRun | None = None

    def take(self, fed: Mapping[str, Any]) -> Part:
        if self._order.has_ended():
            raise StopIteration
        run, self._run = self._run or self._template.again(self._order.place.epoch, self._order.ahead()), None
        outputs = run.run()
        self._run, rows = run, next(self._order)
        mask = np.arange(rows.size) < rows.size - rows.padding
        return Part(list(map(_on_host, outputs)), mask, ~mask)


def _external_source(
    run: InProcessRun, description: Mapping[str, Any], graph: Mapping[str, Any], inputs: Inputs
) -> Source:
    """Only data shows the outputs' types, so the first batch is made at once, and kept for the first iterator."""
    label, begun = description["called"][0], run.again(0)
    try:
        outputs = begun.run()
    except StopIteration:
        raise DataError(f"{label}: the source gave no batch at all.") from None
    unread = [(begun, _whole(outputs))]

    def open_cursor(order: RowIterator) -> Cursor:
        kept = unread.pop() if unread else None
        own, first = kept if kept and order.place.epoch == 0 else (run.again(order.place.epoch), None)
        return _ExternalCursor(own, first, order, label, inputs)

    found = [
        {"name": name, "dtype": output.at(0).dtype, "shape": [None] * output.at(0).ndim}
        for name, output in zip(description["output_names"], outputs, strict=True)
    ]
    return Source({**description, "outputs": description["outputs"] or found}, graph, inputs, open_cursor)


class _ExternalCursor:
    """An epoch ends when a source raises StopIteration."""

    def __init__(self, run: InProcessRun, first: Part | None, order: RowIterator, label: str, inputs: Inputs) -> None:
        self._run, self._first, self._label = run, first, label
        self._epoch, self._end_epoch = order.place.epoch, order.end_epoch
        self._epoch_is_empty, self._layouts = first is None, inputs.layouts

    def take(self, fed: Mapping[str, Any]) -> Part:
        part, self._first = self._first, None
        for name, samples in fed.items():
            self._run.feed(name, samples, self._layouts.get(name))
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
