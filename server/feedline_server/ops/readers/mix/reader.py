"""readers.mix"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import ArgumentError, DataError
from feedline_server.data.listing.listing import ListingBuilder
from feedline_server.data.order.mixed import LONGEST_EPOCH, MixedOrder
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Task
from feedline_server.graph.declaration import Arg, Input, Operator, Output, operator
from feedline_server.graph.ragged import Spec
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.fetch.sources import is_remote
from feedline_server.ops.readers.grouping.keys import key_finder
from feedline_server.ops.readers.mix.classes import MixedClasses, mix_classes
from feedline_server.ops.readers.mix.sources import MixSource, find_sources
from feedline_server.ops.readers.mix.specs import common_specs

_MOST_INPUTS = 4096


@operator("readers.mix")
class MixReader(Reader):
    """Beyond DALI: take each sample from one of several readers. See [Mixing](../guides/sampling.md#mixing).

    Each source has its share of every epoch to within one sample, and is gone through whole, across epochs, before any
    of it repeats. A mix is always shuffled.
    """

    # Its `listing` is not stored, and has only what its sources' give: their samples' count, and their classes.

    sources = Input("In Python, a list of what readers returned. In JSON, one source after another.", most=_MOST_INPUTS)
    value = Output("That of the row's source.", for_each="num_outputs")
    source_id = Output("The source's place in the list, as int32 of shape [1].", only_if="source_ids")

    weights: list[float] | None = Arg(
        "float", "Each source's share, relative to the others. The default is its size.", many=True, minimum=0
    )
    epoch_size: int | None = Arg(
        "int",
        "The samples in an epoch. The default is the sum of the sizes of the sources whose weight is not 0.",
        minimum=1,
        maximum=LONGEST_EPOCH,
    )
    source_ids: bool = Arg("bool", "Add the output `source_id`.", False)
    output_dtypes: list[str] | None = Arg(
        "dtype", "A type for each output, to which the sources' are widened. Without it they must agree.", many=True
    )
    num_outputs: int = Arg("int", "In JSON: how many outputs a source has.", required=True, minimum=1, maximum=1024)

    # These concern a data set, so only its sources take them.
    split_bounds = split_parts = chosen_indices = limit = class_weights = checksums = None
    balance_classes = independent = leads = False

    parts: list[MixSource]
    specs: list[Spec]  # of the outputs that come from the sources
    classes: list[MixedClasses]  # likewise
    remote: set[Reader]  # the readers whose files are in a store

    def check(self) -> None:
        super().check()
        count, rest = divmod(len(self.node.inputs), self.num_outputs)
        if rest:
            raise ArgumentError(f"it has {len(self.node.inputs)} inputs, and needs {self.num_outputs} for each source.")
        if self.weights is not None and len(self.weights) != count:
            raise ArgumentError(f"'weights' has {len(self.weights)} items. Give one for each of the {count} sources.")
        if self.weights is not None and not any(self.weights):
            raise ArgumentError("every source has the weight 0, so there is nothing to draw.")
        if self.output_dtypes is not None and len(self.output_dtypes) != self.num_outputs:
            given = len(self.output_dtypes)
            raise ArgumentError(f"'output_dtypes' has {given} items. Give one for each of {self.num_outputs} outputs.")

    def find_sources(self, operators: Sequence[Operator], outputs: Sequence[str]) -> None:
        self.parts = find_sources(self, self.num_outputs, operators, outputs)
        self._key_finders = [key_finder(part.readers, self.group_by) for part in self.parts]
        for reader in self._key_finders:
            reader.group_by = self.group_by  # so that it lists the keys

    def outputs_with(self, value: str) -> list[str]:
        """Those that give an output of a source."""
        return [self.node.outputs[n % self.num_outputs] for n, own in enumerate(self.node.inputs) if own == value]

    @property
    def is_weighted(self) -> bool:
        """Its weights are not those of samples."""
        return False

    @property
    def is_shuffled(self) -> bool:
        return True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        self.specs = common_specs(self.parts, inputs, self.output_dtypes)
        return *self.specs, *[Spec(np.dtype(np.int32), (1,))] * self.source_ids

    def learn_sources(self) -> None:
        """Once they have their listings."""
        sizes = [len(part.reader.listing) for part in self.parts]
        self._starts = np.cumsum([0, *sizes])
        self._weights = self.weights or sizes
        self._length = self.epoch_size or sum(size for size, own in zip(sizes, self._weights, strict=True) if own)
        if self._length > LONGEST_EPOCH:
            raise DataError(
                f"an epoch would have {self._length:,} samples. Give 'epoch_size', up to {LONGEST_EPOCH:,}."
            )
        self._order = MixedOrder(sizes, self._weights, self._length)
        self.classes = list(map(self._mixed_classes, range(self.num_outputs)))
        listing = ListingBuilder().finish(
            next((mixed.names for mixed in self.classes if mixed.names), []),
            [f"{self.node.label}: {warning}" for mixed in self.classes for warning in mixed.warnings],
        )
        columns = [reader.listing.columns for reader in self._key_finders]
        if all("group_keys" in own for own in columns):
            listing.columns["group_keys"] = np.concatenate([own["group_keys"] for own in columns])
        self.learn(replace(listing, length=sum(sizes), column_classes=dict(self._column_classes())))

    @property
    def epoch_length(self) -> int:
        return self._length

    def attach(self, roots: Roots) -> None:
        """Its sources do the reading."""
        readers = (reader for part in self.parts for reader in part.readers if len(reader.listing.sizes))
        self.remote = {reader for reader in readers if is_remote(reader.folder(roots), reader.listing.files)}

    def describe_sources(self) -> list[dict[str, Any]]:
        total = math.fsum(self._weights)
        return [
            {"name": part.reader.node.name, "samples": len(part.reader.listing), "share": weight / total}
            for part, weight in zip(self.parts, self._weights, strict=True)
        ]

    def indices(self, task: Task) -> np.ndarray:
        """The positions from the epoch's end on are those of stand-ins, one for each entry."""
        if task.in_listing_order or not (beyond := task.positions >= self._length).any():
            return super().indices(task)
        within = super().indices(replace(task, positions=np.where(beyond, 0, task.positions)))
        return np.where(beyond, task.positions - self._length, within)

    def stand_in_bounds(self, row: Task) -> tuple[int, int]:
        """The whole of the bad sample's source, which so keeps its share though it had no other turn in the epoch."""
        entries = self._stand_in_entries(row)
        return self._length + entries.start, self._length + entries.stop

    def by_source(self, indices: np.ndarray) -> Iterator[tuple[MixSource, np.ndarray, np.ndarray]]:
        """Each source that has any of these, where they are, and their indices in its own listing."""
        numbers = self._starts.searchsorted(indices, "right") - 1
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            yield self.parts[number], rows, indices[rows] - self._starts[number]

    def classes_of(self, output: int) -> list[str]:
        return self.classes[output].names if output < self.num_outputs else []

    def listed_labels(self, output: int) -> np.ndarray | None:
        if output == self.num_outputs:
            return np.arange(len(self.parts))
        found = [(part.number, part.outputs[output]) for part in self.parts]
        listed = [(number, reader.listed_labels(place)) for number, (reader, place) in found]
        labels = [self.classes[output].renumbered(number, own).ravel() for number, own in listed if own is not None]
        return np.concatenate(labels) if labels else None

    def sample_name(self, index: int) -> str:
        part, own = self._locate(index)
        return part.reader.sample_name(own)

    def sample_place(self, index: int) -> str:
        part, own = self._locate(index)
        places, name = ", ".join(reader.sample_place(own) for reader in part.readers), part.reader.node.name
        return f"{places} of source {part.number}" + f" {name!r}" * bool(name)

    def describe_sample(self, index: int) -> dict[str, Any]:
        part, own = self._locate(index)
        found = part.reader.describe_sample(own) | {"index": index, "source": part.number}
        for mixed, (reader, place) in zip(self.classes, part.outputs, strict=True):
            if found["label"] is not None and reader.classes_of(place) == part.reader.listing.classes != []:
                return found | {"label": int(mixed.renumbered(part.number, np.array([found["label"]]))[0])}
        return found

    def source_infos(self, output: int, indices: np.ndarray) -> list[str]:
        texts = np.empty(len(indices), object)
        for part, rows, own in self.by_source(indices):
            reader, place = part.outputs[output % self.num_outputs]
            texts[rows] = reader.source_infos(place, own)
        return texts.tolist()

    def _stand_in_entries(self, row: Task) -> range:
        part, _ = self._locate(int(self.indices(row)[0]))
        return range(self._starts[part.number], self._starts[part.number + 1])

    def _shuffled(self, task: Task) -> np.ndarray:
        return self._order.indices(self._seeds(task)[1], task.epochs, task.positions)

    def _locate(self, index: int) -> tuple[MixSource, int]:
        number = int(self._starts.searchsorted(index, "right")) - 1
        return self.parts[number], index - int(self._starts[number])

    def _mixed_classes(self, output: int) -> MixedClasses:
        if self.consumers[output]:
            return mix_classes(self.parts, output)
        with contextlib.suppress(DataError):  # labels that nothing uses need not agree
            return replace(mix_classes(self.parts, output), warnings=[])
        return MixedClasses()

    def _column_classes(self) -> Iterator[tuple[str, list[str]]]:
        for part in self.parts[::-1]:
            for mixed, (reader, place) in zip(self.classes, part.outputs, strict=True):
                columns, own = reader.listing.column_classes, reader.classes_of(place)
                yield from ((column, mixed.names) for column in columns if columns[column] is own)
