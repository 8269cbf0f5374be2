"""The engine as `Pipeline.run` uses it: no server, and results in the caller's own memory."""

import copy
import functools
import itertools
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feedline._arrays.recycling import Recycler
from feedline._arrays.tensor_list import Names
from feedline._code.bundle import Bundle
from feedline._core import timing
from feedline._core.order import Rows
from feedline._core.run_checkpoint import Mark
from feedline._core.settings import DEFAULT_DEPTH
from feedline._graph.external_source import Samples, Source, SourceReader
from feedline.errors import DataError, LimitError
from feedline_server.data.listing.comparison import contents_digest
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores.outages import again_in_an_outage
from feedline_server.engine.admission import Admission
from feedline_server.engine.bad_samples.outsize import refuse_outsize
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import BadSampleError, Prepared, Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.engine.cursor import Cursor
from feedline_server.engine.job import Job, explained
from feedline_server.engine.machine import usable_cores, usable_memory
from feedline_server.engine.memory.handover import Handover, OutputMemory
from feedline_server.engine.parallel_source import ParallelSourceReader
from feedline_server.engine.prefetch import Prefetcher
from feedline_server.engine.read_threads import MOST_HOST_THREADS
from feedline_server.engine.recycling import GpuRecycler
from feedline_server.engine.self_test import choose_gpu
from feedline_server.engine.user_code import (
    declare_types,
    learn_source_types,
    learn_types,
    load_code,
    pool_setup,
    typed_for,
)
from feedline_server.graph.context import Task
from feedline_server.graph.document import blaming, hash_json
from feedline_server.graph.memo import MemoSpace
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec, Stored
from feedline_server.ops.external_source import spec_of
from feedline_server.ops.readers.properties import origin_of
from feedline_server.ops.user.function import PythonFunction
from feedline_server.user_code.packages import OwnCode
from feedline_server.user_code.pool.pool import Pool

log = logging.getLogger("feedline")

# The samples and the layout given with them, for each external source.
SourceData = Mapping[str, tuple[Samples, str | None]]
# A loop holds its last batch until `run` has returned the next.
_HELD_BATCHES = 2


@functools.cache
def _memo_space() -> MemoSpace:
    """For all of the process's pipelines. It is small, since each of a host's ranks has one."""
    return MemoSpace(usable_memory() // 64)


os.register_at_fork(after_in_child=_memo_space.cache_clear)  # another thread may have held its lock


@dataclass
class _Buffer:
    allocate: Callable[[int], Any]
    nbytes: int
    memory: Any = None  # bytes in a NumPy or CuPy array

    def target(self) -> np.ndarray | int:
        self.memory = self.allocate(self.nbytes)
        return self.memory if isinstance(self.memory, np.ndarray) else int(self.memory.data.ptr)


class LocalJob(Job[Any]):
    def __init__(self, prepare: Callable[[], Prepared], marks: list[Mark]) -> None:
        super().__init__()
        self._prepare = prepare
        self.marks = marks  # where the batch after it begins, once its rows are known

    def prepare(self) -> Prepared:
        return self._prepare()


class LocalRun:
    """Uses a GPU if the graph hints at one and there is one. `code` has the user's callables, by their first output."""

    def __init__(
        self,
        document: Mapping[str, Any],
        threads: int | None,
        device_id: int | None,
        gpu_outputs: Collection[int],
        code: Mapping[str, Any],
        processes: int | None,
        start: Mark,
    ) -> None:
        self._graph = graph = CheckedGraph(document)
        self._processes = processes or threads or usable_cores()
        self._parallel_sources: dict[Source, int] = {}
        load_code(graph, own := OwnCode(code), self._pool_for(own))
        with (roots := Roots()).stores.outages.patient_once_reached(timing.TIMEOUT):
            listings = list_dataset(graph, roots)
        for listing in listings:
            for warning in listing.warnings:
                log.warning("%s", warning)
        gpu = None
        if gpu_outputs or any(op.node.device in ("gpu", "mixed") for op in graph.operators):
            gpu, reason = choose_gpu("auto", device_id or 0)
            log.info("the pipeline runs on %s", reason)
        self._gpu_outputs = gpu_outputs
        self._origins = [origin_of(graph.operators, value) for value in graph.document.outputs]
        self.external_sources = graph.external_sources
        self.has_user_code = bool(graph.user_code)
        self._depth = graph.document.depth or DEFAULT_DEPTH
        self.window = self._depth.total
        self._engine = Engine(gpu, threads)
        declare_types(graph)
        learn_source_types(graph, self._engine)
        self._workspace = self._engine.workspace()
        self._memo = _memo_space().memo()
        needs_a_batch = self.external_sources or any(op.results is None for op in graph.typed_by_trial)
        self._program = None if needs_a_batch else Program(graph, gpu is not None, memo=self._memo)
        self._fed_specs: dict[str, Spec] = {}  # what `_program` was made for
        self._begin(start, None)

    def again(self, start: Mark, order: Iterator[Rows] | None) -> Self:
        """An independent run that shares this one's listing and threads: from `start` on, or of `order`."""
        other = copy.copy(self)
        other._begin(start, order)
        return other

    def describe(self) -> dict[str, Any]:
        """Some keys of a service's description. `outputs` is None if they depend on an external source."""
        graph = self._graph
        learn_types(graph, self._engine)
        known = all(value in graph.specs for value in graph.document.outputs)
        return graph.describe_data() | {
            "sharding": graph.sharding._asdict(),
            "output_names": graph.document.output_names,
            "outputs": graph.describe_outputs() if known else None,
        }

    def digest(self) -> str:
        """Of the graph and its listings, without the seed and the batch size. Checkpoints store it."""
        written = self._graph.document.without_sources()
        return hash_json([written["nodes"], written["outputs"], contents_digest(self._graph.listings)])[:32]

    def source_reader(self, source: Source, start: Mark) -> SourceReader:
        document, place = self._graph.document, (start.source_epoch, start.iteration)
        if not source.is_parallel:
            return SourceReader(source, document.batch_size, *place)
        stream = self._graph.random_streams + self._parallel_sources.setdefault(source, len(self._parallel_sources))
        return ParallelSourceReader(source, document.batch_size, *place, self._processes, document.seed, stream)

    def _pool_for(self, own: OwnCode) -> Pool | None:
        """For data sets, and for the functions that ask for it."""
        calls = [op for op in self._graph.python_calls if not isinstance(op, PythonFunction) or op.parallel]
        for op in calls:
            with blaming(op.node.label):
                op.bundle = Bundle(own.find(op.path, op.node.outputs[0]), "its code")
        if not calls:
            return None
        pool = Pool(pool_setup(calls, (), {}, None), self._processes)
        pool.start()
        return pool

    def _begin(self, start: Mark, order: Iterator[Rows] | None) -> None:
        depth, gpu = self._depth, self._engine.gpu
        self._cursor, self._order = Cursor(self._graph, start), order
        self.mark = start  # after the last batch that was taken
        allocate = (GpuRecycler(gpu, depth.gpu_size) if gpu else Recycler(depth.gpu_size + _HELD_BATCHES)).allocate
        self._output_memory = None if gpu else OutputMemory(depth.total + _HELD_BATCHES)
        # A source or a function may keep state, so it sees the batches in order.
        serial = bool(self.external_sources) or any(not op.pool for op in self._graph.python_calls)
        admission = Admission(depth, functools.partial(_Buffer, allocate), 1 if serial else MOST_HOST_THREADS)
        self._prefetcher = Prefetcher(self._engine, admission)
        self.stop = self._prefetcher.admission.stop

    def start(self, read_sources: Callable[[], SourceData], iteration: Callable[[], int]) -> None:
        """`iteration` tells how many batches of their epoch the sources have given."""
        marks: list[Mark] = []

        def next_rows(wanted: int) -> list[Rows]:
            parts = self._cursor.take(wanted) if self._order is None else [*itertools.islice(self._order, 1)]
            marks.append(self._cursor.mark._replace(source_epoch=self.mark.source_epoch, iteration=iteration()))
            return parts

        # Host stages that overlap get their rows here, in order. With sources, the data decides how many there are.
        parts = [] if self.external_sources else next_rows(self._graph.document.batch_size)
        rows_for = next_rows if self.external_sources else lambda _: parts
        self._prefetcher.admission.add(LocalJob(lambda: self._prepare(read_sources(), rows_for), marks))

    def next_epoch(self) -> None:
        """Of the sources, with no batch under way. Without a reader it is also the draws', as on a service."""
        epoch = self.mark.source_epoch + 1
        if not self._graph.readers:
            self._cursor = Cursor(self._graph, Mark(epoch))
        self.mark = self._cursor.mark._replace(source_epoch=epoch)

    def take(self) -> list[tuple[Any, np.ndarray, str, Names | None]]:
        """The oldest batch: for each output, a flat array, the shapes, the layout and the samples' names."""
        job = self._prefetcher.take()
        assert isinstance(job, LocalJob)
        (self.mark,) = job.marks[-1:] or [self.mark]
        batch, buffer = job.batch, job.destination
        self._prefetcher.finish(job)
        if job.error:
            raise _take_error(job)
        assert batch
        results, places = [], iter(batch.places)
        for position, origin in enumerate(self._origins):
            output: Extents
            if position in batch.handed_over:
                output, flat = batch.handed_over[position], batch.handed_over[position].data
            else:
                assert buffer
                _, output, offset = next(places)
                flat = buffer.memory[offset : offset + output.nbytes].view(output.dtype)
            if self._engine.gpu and isinstance(output, Ragged) and position not in self._gpu_outputs:
                flat = output.data.copy()  # labels and draws stay on the host, as in DALI
            names: Names | None = functools.partial(origin.source_info, batch.task) if origin else None
            results.append((flat, output.shapes, output.layout, names))
        return results

    def discard(self, count: int) -> None:
        for _ in range(count):
            if job := self._prefetcher.take():
                self._prefetcher.finish(job)

    def reader_meta(self) -> dict[str, dict[str, Any]]:
        return {
            reader.name_in_meta: {
                "epoch_size": (samples := reader.epoch_length),
                "epoch_size_padded": samples + (-samples % reader.num_shards if reader.pad_last_batch else 0),
                "number_of_shards": reader.num_shards,
                "shard_id": reader.shard_id,
                "pad_last_batch": reader.pad_last_batch,
                "stick_to_shard": reader.stick_to_shard,
            }
            for readers in self._graph.row_pairings
            for reader in readers
        }

    def _prepare(self, given: SourceData, rows_for: Callable[[int], list[Rows]]) -> Prepared:
        fed, gpu = self._accepted(given), self._engine.gpu
        specs = {name: spec_of(batch) for name, batch in fed.items()}
        parts = rows_for(next(map(len, fed.values()), self._graph.document.batch_size))
        if not parts:
            raise StopIteration
        task = task_for(parts, fed)
        if self._program is None or specs != self._fed_specs:
            task = replace(task, returned={})
            graph = typed_for(self._graph, self._engine, specs, task)
            self._program, self._fed_specs = Program(graph, gpu is not None, specs, memo=self._memo), specs
        for value, batch in fed.items():
            if isinstance(batch, DeviceRagged) and (
                not gpu or gpu.ordinal != batch.owner.device.id or value in self._program.read_on_host
            ):
                fed[value] = batch.on_host(batch.owner.get().reshape(-1))
        handover = Handover(self._output_memory) if self._output_memory else None
        prepare = functools.partial(self._engine.prepare, self._program, task, self._workspace, None, handover)
        try:
            return again_in_an_outage(prepare, timing.TIMEOUT, lambda: not self._prefetcher.admission.is_stopped)
        except LimitError as error:
            refusal = explained(error)
        raise LimitError(f"{refusal}{refuse_outsize(self._program, task, self._measure)}")

    def _measure(self, task: Task) -> int:
        assert self._program
        claims = [0]
        batch = self._engine.prepare(self._program, task, reserve=claims.append)
        return claims[-1] + batch.kernel_bytes + batch.nbytes

    def _accepted(self, given: SourceData) -> dict[str, Stored]:
        fed, limit = {}, self._graph.document.batch_size
        rows = next((len(samples) for samples, _ in given.values()), limit)
        for value, source in self.external_sources.items():
            with blaming(source.node.label):
                fed[value] = source.accept(*given[value])
                if len(fed[value]) > limit:
                    raise DataError(f"got {len(fed[value])} samples, and the pipeline's batch_size is {limit}.")
                if len(fed[value]) != rows:
                    raise DataError(f"got {len(fed[value])} samples, while another source gave {rows}.")
        return fed


def _take_error(job: Job[_Buffer]) -> BaseException:
    """The job forgets it, or the traceback's frames would hold it in a cycle, and with it the pipeline's batches."""
    error, job.error = job.error, None
    assert error
    return DataError(str(error)) if isinstance(error, BadSampleError) else error  # the public type, as from a service
