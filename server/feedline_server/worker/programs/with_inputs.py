"""The programs of a version that takes inputs. Each kind of input needs its own, so calls build them."""

import contextlib
import json
import threading
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection

import numpy as np

from feedline._core.error_codes import WorkerDataError
from feedline.errors import ArgumentError, DataError, UnavailableError
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import attach_dataset
from feedline_server.engine.compile.program import Program
from feedline_server.engine.core import Engine
from feedline_server.engine.user_code import dump_types, load_code, recall_types, typed_for
from feedline_server.graph.context import MismatchError, OutageError, SampleError, StorageError, Task
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.external_source import spec_of
from feedline_server.user_code.packages import Packages
from feedline_server.user_code.pool.pool import Pool

# Callers choose the kinds, and graphs count against no budget. Kernels that were compiled outlast their program.
MOST_PROGRAMS = 16

_Key = tuple[Spec, ...]


class ProgramWithInputs(Program):
    @contextlib.contextmanager
    def naming_samples(self, task: Task) -> Iterator[None]:
        try:
            yield
        except SampleError as error:
            graph, read = self.graph, self._read_by(error.value)
            inputs = [f"input '{op.input_name}'" for value, op in graph.external_sources.items() if value in read]
            readers = [reader for reader in graph.every_row_reader if not read.isdisjoint(reader.node.outputs)]
            files = [reader.sample_place(reader.indices(task)[error.row]) for reader in readers]
            where = " and ".join(inputs) or "the batch"
            beside = f" (with {', '.join(files)})" if files else ""
            kind = WorkerDataError if isinstance(error, MismatchError | StorageError) else DataError
            message = f"{error.label}, sample {error.row} of {where}{beside}: {error}"
            raise (UnavailableError if isinstance(error, OutageError) else kind)(message) from None


class ProgramsWithInputs:
    """`graph` has its data set and its user code, if it has any."""

    def __init__(self, graph: CheckedGraph, roots: Roots, packages: Packages, pool: Pool | None) -> None:
        self.graph = graph
        self._pool = pool
        self._roots = roots
        self._packages = packages
        self._programs: dict[_Key, Program] = {}  # the longest unused comes first
        self._lock = threading.Lock()
        self._building = threading.Lock()  # apart, since trying a user's function may take long

    def program_for(self, task: Task, engine: Engine) -> Program:
        fed = {value: spec_of(task.fed[value]) for value in self.graph.external_sources}
        if program := self._find(key := tuple(fed.values())):
            return program
        with self._building:
            program = self._find(key) or self._build(fed, task, engine)
            with self._lock:
                self._programs[key] = program
                if len(self._programs) > MOST_PROGRAMS:
                    del self._programs[next(iter(self._programs))]
            return program

    def _find(self, key: _Key) -> Program | None:
        with self._lock:
            if key in self._programs:
                self._programs[key] = self._programs.pop(key)
            return self._programs.get(key)

    def _build(self, fed: Mapping[str, Spec], task: Task, engine: Engine) -> Program:
        # Operators keep what they learn of their inputs, so programs that run at once cannot share them.
        graph = CheckedGraph(self.graph.document.to_json())
        attach_dataset(graph, self.graph.listings, self._roots)
        for own, first in zip(graph.readers, self.graph.readers, strict=True):
            own.cache_partition = first.cache_partition
        for call, fetched in zip(graph.python_calls, self.graph.python_calls, strict=True):
            call.bundle = fetched.bundle
        load_code(graph, self._packages, self._pool)
        recall_types(graph, dump_types(self.graph))
        try:
            return ProgramWithInputs(typed_for(graph, engine, fed, task), engine.gpu is not None, fed)
        except ArgumentError as error:
            kinds = (f"'{op.input_name}' {_described(fed[value])}" for value, op in graph.external_sources.items())
            raise ArgumentError(f"{error} The call gave {', '.join(kinds)}.") from None


def _described(spec: Spec) -> str:
    return f"as {spec.dtype} with {spec.ndim} axes ({spec.layout or 'no layout'})"


def send_specs(process: Connection, program: Program) -> None:
    """What a trial process needs to build the same program."""
    specs = {value: program.specs[value] for value in program.graph.external_sources}
    process.send_bytes(json.dumps({value: [s.dtype.name, s.shape, s.layout] for value, s in specs.items()}).encode())


def receive_specs(worker: Connection) -> dict[str, Spec]:
    sent = json.loads(worker.recv_bytes())
    return {value: Spec(np.dtype(dtype), tuple(shape), layout) for value, (dtype, shape, layout) in sent.items()}


def send_inputs(process: Connection, task: Task) -> None:
    for _, batch in sorted(task.fed.items()):
        assert isinstance(batch, Ragged)
        process.send_bytes(batch.shapes.tobytes())
        process.send_bytes(batch.data.view(np.uint8).data)


def receive_inputs(worker: Connection, program: Program, rows: int) -> dict[str, Ragged]:
    fed = {}
    for value in sorted(program.graph.external_sources):
        spec = program.specs[value]
        shapes = np.frombuffer(worker.recv_bytes(), np.int64).reshape(rows, spec.ndim).copy()
        fed[value] = Extents.of(spec, shapes).on_host(np.frombuffer(worker.recv_bytes(), np.uint8).copy())
    return fed
