"""The engine as `Pipeline.run` uses it: no server, and results in the caller's own memory."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feedline._external_source import Samples
from feedline._order import Rows, Schedule
from feedline.errors import DataError
from feedline_server.data.roots import Roots
from feedline_server.engine.analysis import CheckedGraph
from feedline_server.engine.core import Engine, choose_gpu
from feedline_server.engine.dataset import list_dataset, sample_count
from feedline_server.engine.prefetch import Prefetcher
from feedline_server.engine.program import Prepared, Program, task_for
from feedline_server.engine.recycling import Recycler
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import MAX_AXES, DeviceRagged, Ragged, Spec, Stored

log = logging.getLogger("feedline")

# The samples and the layout given with them, for each external source.
Fed = Mapping[str, tuple[Samples, str | None]]


@dataclass(frozen=True)
class _Buffer:
    memory: Any  # bytes in a NumPy or CuPy array

    @property
    def target(self) -> np.ndarray | int:
        return self.memory if isinstance(self.memory, np.ndarray) else int(self.memory.data.ptr)


class _Cursor:
    """Walks through one epoch after another, unless it is given an order of batches to follow."""

    def __init__(self, graph: CheckedGraph, epoch: int, order: Iterator[Rows] | None) -> None:
        self._seed = graph.document.seed
        self._schedule = Schedule(sample_count(graph), graph.sharding, graph.document.batch_size, last_batch="pad")
        self._pads = any(reader.pad_last_batch for reader in graph.readers)
        self._epoch, self._offset, self._order = epoch, 0, order

    def take(self, wanted: int) -> list[Rows]:
        if self._order is not None:
            return [next(self._order)]
        samples, parts = self._schedule.samples, []
        if samples is None:
            self._offset += wanted
            return [Rows(self._seed, self._epoch, self._offset - wanted, wanted)]
        while wanted:
            begin, end = self._schedule.sharding.bounds(samples, self._epoch)
            length = (self._schedule.steps() or 0) * self._schedule.batch_size if self._pads else end - begin
            rows = min(wanted, length - self._offset)
            count = max(0, min(rows, end - begin - self._offset))
            parts.append(Rows(self._seed, self._epoch, begin + self._offset, count, rows - count, end - 1))
            wanted -= rows
            self._offset += rows
            if self._offset == length:
                self._epoch, self._offset = self._epoch + 1, 0
        return parts


class LocalRun:
    """Uses a GPU if the graph hints at one and there is one."""

    def __init__(self, document: Mapping[str, Any], threads: int | None, device_id: int | None, gpu_output: bool):
        self._graph = graph = CheckedGraph(document)
        self._listings = list_dataset(graph, Roots())
        for listing in self._listings:
            for warning in listing.warnings:
                log.warning("%s", warning)
        gpu = None
        if gpu_output or any(op.node.device in ("gpu", "mixed") for op in graph.operators):
            gpu, reason = choose_gpu("auto", device_id or 0)
            log.info("the pipeline runs on %s", reason)
        self.external_sources = graph.external_sources
        self.window = graph.document.depth.total
        self._engine = Engine(gpu, threads)
        self._begin(0, None)

    def again(self, epoch: int, order: Iterator[Rows] | None) -> Self:
        """An independent run that shares this one's listing and thread pools."""
        other = copy.copy(self)
        other._begin(epoch, order)
        return other

    def describe(self) -> dict[str, Any]:
        """Some keys of a service's description. `outputs` is None if they depend on an external source."""
        graph = self._graph
        known = all(value in graph.specs for value in graph.document.outputs)
        return {
            "samples": sample_count(graph),
            "classes": self._listings[0].classes if self._listings else [],
            "sharding": graph.sharding._asdict(),
            "output_names": graph.document.output_names,
            "outputs": graph.describe_outputs() if known else None,
        }

    def _begin(self, epoch: int, order: Iterator[Rows] | None) -> None:
        graph, gpu = self._graph, self._engine.gpu
        self._cursor = _Cursor(graph, epoch, order)
        self._program: Program | None = None
        self._fed_specs: dict[str, Spec] = {}  # what `_program` was made for
        allocate = gpu.array if gpu else Recycler(graph.document.depth.gpu_size).allocate
        self._prefetcher = Prefetcher(self._engine, graph.document.depth, lambda nbytes: _Buffer(allocate(nbytes)))
        self.stop = self._prefetcher.stop

    def start(self, read_sources: Callable[[], Fed]) -> None:
        self._prefetcher.submit(0, lambda: self._prepare(read_sources()))

    def take(self) -> list[tuple[Any, np.ndarray, str]]:
        """The oldest batch: for each output, a flat array, the shapes and the layout."""
        job = self._prefetcher.take()
        assert job is not None
        if job.error:
            raise job.error
        assert job.batch and job.destination
        results = []
        for _, output, offset in job.batch.places:
            flat = job.destination.memory[offset : offset + output.nbytes].view(output.dtype)
            if self._engine.gpu and isinstance(output, Ragged):
                flat = output.data.copy()  # labels and draws stay on the host, as in DALI
            results.append((flat, output.shapes, output.layout))
        return results

    def discard(self, count: int) -> None:
        for _ in range(count):
            self._prefetcher.take()

    def reader_meta(self) -> dict[str, dict[str, Any]]:
        return {
            reader.node.name or reader.node.outputs[0]: {
                "epoch_size": (samples := len(reader.listing)),
                "epoch_size_padded": samples + (-samples % reader.num_shards if reader.pad_last_batch else 0),
                "number_of_shards": reader.num_shards,
                "shard_id": reader.shard_id,
                "pad_last_batch": reader.pad_last_batch,
                "stick_to_shard": reader.stick_to_shard,
            }
            for reader in self._graph.readers
        }

    def _prepare(self, given: Fed) -> Prepared:
        fed, limit = {}, self._graph.document.batch_size
        rows = next((len(samples) for samples, _ in given.values()), limit)
        for value, source in self.external_sources.items():
            with blaming(source.node.label):
                fed[value] = source.accept(*given[value])
                if len(fed[value]) > limit:
                    raise DataError(f"got {len(fed[value])} samples, and the pipeline's batch_size is {limit}.")
                if len(fed[value]) != rows:
                    raise DataError(f"got {len(fed[value])} samples, while another source gave {rows}.")
        specs = {name: _spec_of(batch) for name, batch in fed.items()}
        if self._program is None or specs != self._fed_specs:
            self._program, self._fed_specs = Program(self._graph, self._engine.gpu is not None, specs), specs
        gpu = self._engine.gpu
        for value, batch in fed.items():
            if isinstance(batch, DeviceRagged) and (
                not gpu or gpu.ordinal != batch.owner.device.id or value in self._program.read_on_host
            ):
                fed[value] = batch.on_host(batch.owner.get().reshape(-1))
        return self._engine.prepare(self._program, replace(task_for(self._cursor.take(rows)), fed=fed))


def _spec_of(batch: Stored) -> Spec:
    # A short vector or a lone element can set a rank, as in `reshape` and `one_hot`. The rest is left to each batch.
    first = tuple(batch.shapes[0].tolist())
    telling = (batch.shapes == first).all() and (set(first) == {1} or (len(first) == 1 and first[0] <= MAX_AXES))
    return Spec(batch.dtype, first if telling else (None,) * len(first), batch.layout)
