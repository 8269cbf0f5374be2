"""A checked graph, rewritten and split between the host stage and the kernel stage."""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from feedline._core.error_codes import WorkerDataError
from feedline._core.order import Rows
from feedline._core.settings import MAX_SUSPECTS
from feedline.errors import DataError, UnavailableError
from feedline_server.engine.compile.branches import Branches
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.fusion import (
    fuse_decoder_crops,
    fuse_expressions,
    fuse_image_chains,
    fuse_video_frames,
)
from feedline_server.engine.compile.switches import fuse_switches
from feedline_server.engine.memory.arenas import ALIGNMENT, Block, Workspace
from feedline_server.engine.read_threads import ReadHistory
from feedline_server.graph.context import Batch, MismatchError, OutageError, PythonTime, SampleError, StorageError, Task
from feedline_server.graph.declaration import KernelOperator, Operator, Plan, ViewOperator
from feedline_server.graph.hangs import HarmfulSampleError
from feedline_server.graph.lowering import Lowering, lowered
from feedline_server.graph.memo import Memo
from feedline_server.graph.ragged import Extents, Ragged, Spec, Stored
from feedline_server.ops.constant import Const
from feedline_server.ops.gather.fill import Spread
from feedline_server.ops.readers.mix.reading import with_mix_as_one


class BadSampleError(DataError):
    """The fault lies with one sample, so the batch could be made without it.

    `mismatch` is the sample's index in the data set, if another worker may have a sound copy of it. `entries` has the
    indices of the row's samples that may be at fault, which are several only with independent readers.
    """

    def __init__(self, message: str, row: int = 0, mismatch: int | None = None, entries: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.row, self.mismatch, self.entries = row, mismatch, entries


@dataclass(frozen=True)
class PlannedKernel:
    """A kernel operator, planned for one batch."""

    op: KernelOperator
    params: Any
    result: Extents


class Program:
    """`fed` describes the external sources. Without `fuse` or `memo` results are the same, only slower.

    `suspects` has the indices of samples that have killed a process or hung a decoder, here or elsewhere.
    """

    def __init__(
        self,
        graph: CheckedGraph,
        on_gpu: bool,
        fed: Mapping[str, Spec] | None = None,
        fuse: bool = True,
        memo: Memo | None = None,
    ):
        self.memo = memo
        self.suspects, self._suspecting = frozenset[int](), threading.Lock()
        self.read_histories = collections.defaultdict[int, ReadHistory](ReadHistory)  # by a read's place in a batch
        self.graph = graph
        self.on_gpu = on_gpu
        self.specs = graph.infer(fed) if fed else dict(graph.specs)
        written, outputs = with_mix_as_one(graph.operators), graph.document.outputs
        fused = fuse_switches(written, outputs, self.specs, graph.scopes) if fuse else written
        regrouped = graph.scopes.regrouped(fused, outputs)
        self.operators = [part for op in regrouped for part in lowered(op, self.specs)]
        self._viewed: dict[str, str] = {}
        for op in self.operators:
            if isinstance(op, ViewOperator):
                self._viewed[op.node.outputs[0]] = self.storage(op.node.inputs[0])
        self.outputs = self._deliverable(outputs)
        if fuse:
            for rewrite in (fuse_decoder_crops, fuse_image_chains, fuse_video_frames, fuse_expressions):
                self.operators = rewrite(self.operators, self.outputs)
        self.in_host_stage, self.read_on_host = _host_stage(self.operators, on_gpu)
        self._plan_keepers = {op for op in self.operators if op.follows_shapes and not op.host_reads()}
        self._last_plans: dict[Operator, tuple[list[np.ndarray], Any, Extents]] = {}

    def planned(
        self, op: KernelOperator | ViewOperator, batch: Batch, inputs: Sequence[Extents]
    ) -> tuple[Any, Extents]:
        """An operator's params and result. Planning can take longer than a GPU's kernel, and shapes often repeat."""
        shapes = [item.shapes for item in inputs]
        if (last := self._last_plans.get(op)) and all(map(_are_equal, shapes, last[0])):
            return last[1:]
        if isinstance(op, ViewOperator):
            plan, repeated = Plan(op.shapes(batch, *inputs)), inputs[0].repeated
        else:
            plan, repeated = op.plan(batch, *inputs), op.across_batch
        result = Extents.of(self.specs[op.node.outputs[0]], plan.shapes, repeated)
        if op in self._plan_keepers:
            self._last_plans[op] = shapes, plan.params, result
        return plan.params, result

    def storage(self, value: str) -> str:
        """The value whose memory this one is: itself, unless it is a view."""
        return self._viewed.get(value, value)

    def _deliverable(self, outputs: Sequence[str]) -> list[str]:
        """A trainer gets arrays of its own, so a constant that is an output is written out for each sample."""
        constants = {op.node.outputs[0] for op in self.operators if isinstance(op, Const)}
        spread: dict[str, str] = {}
        for node in [op.node for op in self.operators]:
            if (value := node.outputs[0]) in outputs and self.storage(value) in constants:
                parts = Lowering(replace(node, outputs=[f"{value}\0spread"]), self.specs)
                spread[value] = parts.add(Spread, value)
                self.operators += parts.operators
        return [spread.get(value, value) for value in outputs]

    def indices(self, task: Task) -> np.ndarray:
        """Each row's index in the data set, or -1 for padding."""
        readers = self.graph.row_readers
        return np.where(task.mask, readers[0].indices(task) if readers else task.positions, -1)

    def entries(self, task: Task) -> np.ndarray:
        """For each of the graph's `row_pairings`, the index of each row's sample."""
        return np.stack([readers[0].first_entry + readers[0].indices(task) for readers in self.graph.row_pairings])

    def suspect(self, samples: Iterable[int]) -> None:
        with self._suspecting:
            new = (sample for sample in samples if sample not in self.suspects)
            self.suspects = self.suspects.union(itertools.islice(new, MAX_SUSPECTS - len(self.suspects)))

    @contextlib.contextmanager
    def naming_samples(self, task: Task) -> Iterator[None]:
        try:
            yield
        except SampleError as error:
            samples = self._samples_behind(error, task)
            found = list(samples)
            sample = " with ".join(f"sample {entry} ({names})" for entry, names in samples.items())
            message = f"{error.label}, {sample or f'sample {error.row} of the batch'}: {error}"
            if isinstance(error, OutageError):
                raise UnavailableError(message) from None
            if isinstance(error, StorageError) or (isinstance(error, MismatchError) and not found):
                raise WorkerDataError(message) from None
            # A known suspect explains its row. Its ever new partners would use up the room for real ones.
            if isinstance(error, HarmfulSampleError) and self.suspects.isdisjoint(found):
                self.suspect(found)
            mismatch = found[0] if found and isinstance(error, MismatchError) else None
            raise (BadSampleError(message, error.row, mismatch, found) if found else DataError(message)) from None

    def _samples_behind(self, error: SampleError, task: Task) -> dict[int, str]:
        """By their indices, the names of the row's samples that may be at fault."""
        read, pairings = self._read_by(error.value), list(filter(None, self.graph.row_pairings))
        used = [readers for readers in pairings if any(read.intersection(one.node.outputs) for one in readers)]
        samples = {}
        for readers in used or pairings:
            found = [(reader, int(reader.indices(task)[error.row])) for reader in readers]
            samples[readers[0].first_entry + found[0][1]] = ", ".join(one.sample_place(index) for one, index in found)
        return samples

    def _read_by(self, value: str | None) -> set[str]:
        """The values that this one depends on, as it is computed and as it was written; or all, without one."""
        read = {value} if value else set(self.graph.document.outputs)
        for node in reversed([*self.graph.document.running_order, *(op.node for op in self.operators)]):
            if not read.isdisjoint(node.outputs):
                read.update(node.reads)
        return read


class Place(NamedTuple):
    name: str
    value: Extents
    offset: int  # in bytes


@dataclass(frozen=True)
class Planned:
    """A batch whose every shape is known."""

    program: Program
    task: Task
    values: dict[str, Extents]  # a Ragged where the host stage computed it
    storage_seconds: float
    python_times: Sequence[PythonTime] = field(default=(), kw_only=True)
    # By their positions, the outputs that already lie in the consumer's memory.
    handed_over: Mapping[int, Ragged] = field(default_factory=dict, kw_only=True)

    @functools.cached_property
    def places(self) -> list[Place]:
        """The other outputs, in order, as they lie in the destination."""
        places, end = [], 0
        for position, name in enumerate(self.program.outputs):
            if position not in self.handed_over:
                places.append(place := Place(name, self.values[name], end + -end % ALIGNMENT))
                end = place.offset + place.value.nbytes
        return places

    @property
    def nbytes(self) -> int:
        """How large the destination must be."""
        return self.places[-1].offset + self.places[-1].value.nbytes if self.places else 0


@dataclass(frozen=True)
class Prepared(Planned):
    """A batch after the host stage, for which `steps` remain to be run."""

    steps: list[PlannedKernel]
    branches: Branches
    workspace: Workspace
    kernel_bytes: int  # what they work in, on the engine's device


@dataclass(frozen=True)
class Computed(Planned):
    """A batch that lies finished on the engine's device, and can be copied to any number of destinations."""

    block: Block
    kernel_seconds: float


def task_for(parts: Sequence[Rows], fed: Mapping[str, Stored] | None = None) -> Task:
    total, end = sum(rows.size for rows in parts), 0
    epochs, positions, mask = np.empty(total, np.int64), np.empty(total, np.int64), np.zeros(total, bool)
    for rows in parts:
        start, middle, end = end, end + rows.count, end + rows.count + rows.padding
        epochs[start:end], mask[start:middle] = rows.epoch, True
        positions[start:middle], positions[middle:end] = np.arange(rows.count) + rows.start, rows.pad_position
        for run in rows.rest:
            start, end = end, end + run.length
            epochs[start:end], mask[start:end] = run.epoch, True
            positions[start:end] = np.arange(run.length) + run.start
    return Task(parts[0].seed, epochs, positions, mask, fed or {})


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    return one is other or np.array_equal(one, other)


def _host_stage(operators: Sequence[Operator], on_gpu: bool) -> tuple[set[Operator], set[str]]:
    """The operators that the kernel stage cannot run or whose results the host stage reads; and what it reads."""
    chosen: set[Operator] = set()
    needed: set[str] = set()
    for op in reversed(operators):
        needed.update(op.host_reads())
        is_read = not needed.isdisjoint(op.node.outputs)
        if not isinstance(op, KernelOperator):
            chosen.add(op)
            if is_read and isinstance(op, ViewOperator):
                needed.add(op.node.inputs[0])
        # The CPU's kernel stage sees only a run of rows at a time.
        elif is_read or (op.across_batch and not on_gpu):
            chosen.add(op)
            needed.update(op.node.inputs)
        elif op.reads_other_rows and not on_gpu:
            needed.update(op.node.inputs)
    return chosen, needed
