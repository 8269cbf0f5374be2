"""A checked graph, rewritten and split between the host stage and the kernel stage."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline._order import Rows
from feedline.errors import DataError
from feedline_server.engine.analysis import CheckedGraph
from feedline_server.engine.fusion import fuse_image_chains
from feedline_server.graph.context import SampleError, Task
from feedline_server.graph.declaration import KernelOperator, Operator
from feedline_server.graph.ragged import Extents, Spec

# CUDA's allocation alignment, which frameworks assume of an array's start.
_ALIGNMENT = 256


@dataclass(frozen=True)
class Step:
    """A kernel operator, planned for one batch."""

    op: KernelOperator
    params: Any
    result: Extents


class Program:
    """`fed` describes the external sources. Without `fuse` results are the same, only slower."""

    def __init__(self, graph: CheckedGraph, on_gpu: bool, fed: Mapping[str, Spec] | None = None, fuse: bool = True):
        self.graph = graph
        self.specs = graph.infer(fed) if fed else graph.specs
        self.outputs = graph.document.outputs
        lowered = [part for op in graph.operators for part in op.lower()]
        self.operators = fuse_image_chains(lowered, self.outputs) if fuse else lowered
        self.in_host_stage = _host_stage_operators(self.operators, on_gpu)

    def indices(self, task: Task) -> np.ndarray:
        """Each row's index in the data set, or -1 for padding."""
        readers = self.graph.readers
        return np.where(task.mask, readers[0].indices(task) if readers else task.positions, -1)

    @contextlib.contextmanager
    def naming_samples(self, task: Task) -> Iterator[None]:
        try:
            yield
        except SampleError as error:
            found = [(reader.listing, reader.indices(task)[error.row]) for reader in self.graph.readers]
            names = ", ".join(listing.name(index) for listing, index in found)
            sample = f"sample {found[0][1]} ({names})" if found else f"sample {error.row} of the batch"
            raise DataError(f"{error.label}, {sample}: {error}") from None


class Place(NamedTuple):
    name: str
    value: Extents
    offset: int  # in bytes


@dataclass(frozen=True)
class Prepared:
    """A batch after the host stage: every shape is known, and `steps` remain to be run."""

    program: Program
    task: Task
    values: dict[str, Extents]  # a Ragged where the host stage computed it
    steps: list[Step]

    @functools.cached_property
    def places(self) -> list[Place]:
        """The outputs, in order, as they lie in the destination."""
        places, end = [], 0
        for name in self.program.outputs:
            place = Place(name, self.values[name], -(-end // _ALIGNMENT) * _ALIGNMENT)
            places.append(place)
            end = place.offset + place.value.nbytes
        return places

    @property
    def nbytes(self) -> int:
        """How large the destination must be."""
        return self.places[-1].offset + self.places[-1].value.nbytes


def task_for(parts: Sequence[Rows]) -> Task:
    epochs, positions, mask = [], [], []
    for rows in parts:
        epochs.append(np.full(rows.count + rows.padding, rows.epoch))
        positions += [np.arange(rows.start, rows.start + rows.count), np.full(rows.padding, rows.pad_position)]
        mask.append(np.arange(rows.count + rows.padding) < rows.count)
    return Task(parts[0].seed, np.concatenate(epochs), np.concatenate(positions), np.concatenate(mask))


def _host_stage_operators(operators: Sequence[Operator], on_gpu: bool) -> set[Operator]:
    """Those without a kernel for this device, and all whose data the host stage reads."""
    chosen: set[Operator] = set()
    needed: set[str] = set()
    for op in reversed(operators):
        needed.update(op.host_reads())
        if not isinstance(op, KernelOperator):
            chosen.add(op)
        elif needed.intersection(op.node.outputs) or (on_gpu and not op.has_gpu_form):
            chosen.add(op)
            needed.update(op.node.inputs)
    return chosen
