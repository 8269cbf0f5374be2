"""Where a FeedlineDataset's batches come from: a service, or the engine in this process.

A source is fixed when the dataset is made. Each iterator opens its own cursor on it. A cursor holds its loader or
run alone, and their finalizers give everything back when it is dropped.
"""

import abc
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline._arrays.tensor_list import TensorList
from feedline._client import Client
from feedline._core.order import Rows, Schedule, Sharding
from feedline._in_process import InProcessRun
from feedline._loader.loader import Loader
from feedline._service.readiness import Wanted
from feedline.errors import ArgumentError, DataError
from feedline.pipeline import Pipeline


class Output(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]  # of one sample


class Part(NamedTuple):
    """Consecutive rows. An output is one array, or a list of samples that may differ in shape."""

    outputs: list[Any]
    mask: np.ndarray
    padding: np.ndarray  # a masked row may also be a stand-in

    def rows(self, start: int, stop: int | None = None) -> "Part":
        return Part([output[start:stop] for output in self.outputs], self.mask[start:stop], self.padding[start:stop])


@dataclass(frozen=True)
class Epochs:
    """`count` epochs from `first`, or all that follow it."""

    first: int
    count: int | None

    def includes(self, epoch: int) -> bool:
        return self.count is None or epoch < self.first + self.count


class Source(abc.ABC):
    external = False  # an external source decides how long batches and epochs are

    def __init__(self, description: Mapping[str, Any], graph: Mapping[str, Any]) -> None:
        self.batch_size: int = graph["batch_size"]
        self.seed: int = graph["seed"]
        self.samples: int | None = description["samples"]
        self.classes: list[str] = description["classes"]
        self.sharding = Sharding(**description["sharding"])
        self.reader_pads = any((node.get("args") or {}).get("pad_last_batch") for node in graph["nodes"])
        self.outputs = [Output(o["name"], np.dtype(o["dtype"]), tuple(o["shape"])) for o in description["outputs"]]

    @abc.abstractmethod
    def open(self, schedule: Schedule, epochs: Epochs) -> Iterator[Part]:
        """A cursor. It is no generator, because one that has raised would next report the end of the data."""


class ServiceSource(Source):
    def __init__(
        self, client: Client, name: str, version: Any, ranks: tuple[int | None, int | None], options: Mapping[str, Any]
    ) -> None:
        """`options` are those of the loader's arguments that were given."""
        # A trial loader settles the version, and fails here with its own type of error rather than TensorFlow's.
        with client.loader(name, version=version, rank=ranks[0], world_size=ranks[1], **options) as trial:
            settings = {"seed": trial.seed, "batch_size": trial.batch_size}
            description: dict[str, Any] = client.describe(name, trial.version) | settings
        self._client, self._name, self._options = client, name, options
        self._version: Any = Wanted.of(description)._replace(is_agreed=True)
        super().__init__(description, description["graph"] | settings)

    def open(self, schedule: Schedule, epochs: Epochs) -> Iterator[Part]:
        loader = self._client.loader(
            self._name,
            version=self._version,
            rank=schedule.rank,
            world_size=schedule.world_size,
            last_batch=schedule.last_batch,
            ragged=[position for position, output in enumerate(self.outputs) if None in output.shape],
            **self._options,
        )
        return _LoaderCursor(loader, epochs)


class _LoaderCursor(Iterator[Part]):
    def __init__(self, loader: Loader, epochs: Epochs) -> None:
        self._loader, self._epochs, self._epoch = loader, epochs, epochs.first
        loader.set_epoch(epochs.first)
        self._batches = iter(loader)

    def __next__(self) -> Part:
        while (batch := next(self._batches, None)) is None:
            if not self._epochs.includes(self._epoch + 1):
                self._loader.close()
                raise StopIteration
            self._epoch += 1
            self._batches = iter(self._loader)
        return Part(list(batch), batch.mask, batch.indices < 0)


def local_source(pipeline: Pipeline) -> Source:
    run = pipeline._built()
    description = run.describe()
    for label in description["fed"]:
        raise ArgumentError(f"{label}: a dataset cannot call feed_input. Give it a 'source', and pass the Pipeline.")
    graph = pipeline.to_dict() | {"seed": pipeline.seed}
    return (_ExternalSource if description["called"] else _LocalSource)(run, description, graph)


class _LocalSource(Source):
    def __init__(self, run: InProcessRun, description: Mapping[str, Any], graph: Mapping[str, Any]) -> None:
        super().__init__(description, graph)
        self._run = run

    def open(self, schedule: Schedule, epochs: Epochs) -> Iterator[Part]:
        return _ScheduledCursor(self._run, schedule, self.seed, epochs)


class _ScheduledCursor(Iterator[Part]):
    """The batches that a loader would give. As there, a batch that failed is the next to be tried."""

    def __init__(self, template: InProcessRun, schedule: Schedule, seed: int, epochs: Epochs) -> None:
        self._template, self._plan = template, (schedule, seed, epochs)
        self._run: InProcessRun | None = None
        self._step = 0

    def __next__(self) -> Part:
        rows = next(_order(*self._plan, self._step))
        run, self._run = self._run or self._template.again(rows.epoch, _order(*self._plan, self._step)), None
        outputs = run.run()
        self._run, self._step = run, self._step + 1
        mask = np.arange(rows.count + rows.padding) < rows.count
        return Part(list(map(_on_host, outputs)), mask, ~mask)


def _order(schedule: Schedule, seed: int, epochs: Epochs, first_step: int) -> Iterator[Rows]:
    steps = schedule.steps()
    for number in itertools.count(first_step):
        passed, step = (0, number) if steps is None else divmod(number, steps)
        if not epochs.includes(epochs.first + passed):
            return
        yield schedule.rows(seed, epochs.first + passed, step * schedule.stride)


class _ExternalSource(Source):
    """Only data shows the outputs' types, so the first batch is made at once, and kept for the first iterator."""

    external = True

    def __init__(self, run: InProcessRun, description: Mapping[str, Any], graph: Mapping[str, Any]) -> None:
        self._run, self._label = run, description["called"][0]
        self._begun: tuple[InProcessRun, Part] | None = None
        begun = run.again(0)
        try:
            outputs = begun.run()
        except StopIteration:
            raise DataError(f"{self._label}: the source gave no batch at all.") from None
        self._begun = begun, _whole(outputs)
        found = [
            {"name": name, "dtype": output.at(0).dtype, "shape": [None] * output.at(0).ndim}
            for name, output in zip(description["output_names"], outputs, strict=True)
        ]
        super().__init__({**description, "outputs": description["outputs"] or found}, graph)

    def open(self, schedule: Schedule, epochs: Epochs) -> Iterator[Part]:
        begun, self._begun = self._begun, None
        run, first = begun if begun and epochs.first == 0 else (self._run.again(epochs.first), None)
        return _ExternalCursor(run, first, epochs, self._label)


class _ExternalCursor(Iterator[Part]):
    """An epoch ends when a source raises StopIteration."""

    def __init__(self, run: InProcessRun, first: Part | None, epochs: Epochs, label: str) -> None:
        self._run, self._first, self._epochs, self._label = run, first, epochs, label
        self._epoch = epochs.first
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
                if not self._epochs.includes(self._epoch + 1):
                    raise
                self._epoch, self._epoch_is_empty = self._epoch + 1, True
                self._run.reset()
        return part


def _whole(outputs: tuple[TensorList, ...]) -> Part:
    mask = np.ones(len(outputs[0]), np.bool_)
    return Part(list(map(_on_host, outputs)), mask, ~mask)


def _on_host(output: TensorList) -> Any:
    return output.as_array() if output.is_dense_tensor() else list(output)
