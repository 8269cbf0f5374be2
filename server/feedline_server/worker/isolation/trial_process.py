"""The process in which a suspect batch is made first, and the messages that it takes. `crash_check` is the other end.

A message is JSON: either a pipeline, which its snapshot follows, or the rows of a batch, which its inputs follow.
Each is answered if the process is still there to do so. The two ends share which files have hung a decoder.

A user's code is first run here too, when its pipeline is registered: a crash there would otherwise kill each worker in
turn that takes up the listing. That pipeline is answered with the code's files and output types, or with an error.
"""

import contextlib
import json
import os
import resource
import signal
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feedline._core.error_codes import decode_error, encode_error
from feedline.errors import DeviceError, FeedlineError
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import attach_dataset
from feedline_server.engine.compile.program import Program
from feedline_server.engine.core import Engine
from feedline_server.engine.device import Gpu
from feedline_server.engine.user_code import dump_types, learn_types, load_code, pool_setup, restore_code, with_code
from feedline_server.graph import hangs
from feedline_server.graph.context import Task
from feedline_server.graph.document import blaming
from feedline_server.native.compile_activity import report_to_parent
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.dataset import DatasetReader
from feedline_server.user_code.data_files import watch_code
from feedline_server.user_code.packages import Packages
from feedline_server.user_code.pool.pool import Pool
from feedline_server.worker.programs.with_inputs import receive_inputs, receive_specs, send_inputs, send_specs

GPU_BROKE = 70  # an exit status
_IDLE_SECONDS = 5
# SIGALRM ends a batch that takes longer, so that it does not hold up every other suspect.
_MOST_SECONDS = 60
# For importing a user's packages and trying their functions, while kernels compile.
MOST_LEARNING_SECONDS = 300


class Findings(NamedTuple):
    types: str  # as `dump_types` gives them
    files: dict[str, str]  # the digests of the imported code's
    probes: list[str | None]  # for each reader


def send_program(process: Connection, program: Program, with_gpu: bool) -> None:
    """A CUDA context is slow to make. Without one, a GPU's program gets its host stage, which is all that can crash."""
    request = {"graph": program.graph.document.to_json(), "on_gpu": program.on_gpu, "with_gpu": with_gpu}
    process.send_bytes(json.dumps(request).encode())
    snapshot = dump_snapshot(program.graph.listings, compress=False)
    process.send_bytes(with_code(snapshot, dump_types(program.graph), {}))
    _send_bundles(process, program.graph)
    send_specs(process, program)
    process.recv_bytes()


def ask_about_code(process: Connection, graph: CheckedGraph, snapshot: bytes) -> Findings:
    """The process ends after this."""
    process.send_bytes(json.dumps({"graph": graph.document.to_json(), "learn": True}).encode())
    process.send_bytes(snapshot)
    _send_bundles(process, graph)
    if isinstance(answer := json.loads(process.recv_bytes()), list):
        raise decode_error(*answer)
    return Findings(**answer)


def _send_bundles(process: Connection, graph: CheckedGraph) -> None:
    for op in graph.python_calls:
        if op.bundle:
            send_handle(process, op.bundle.fileno(), 0)


def send_task(process: Connection, task: Task) -> None:
    fields = ["epochs", "positions", "mask", *["redraws"] * (task.redraws is not None)]
    rows = {field: getattr(task, field).tolist() for field in fields}
    process.send_bytes(json.dumps([task.seed, task.in_listing_order, rows, hangs.known()]).encode())
    send_inputs(process, task)
    hangs.learn(json.loads(process.recv_bytes()))


def run_trials(roots: Roots, packages: Packages, threads: int | None, device_id: int, worker: Connection) -> None:
    """Until the worker closes the connection or has nothing more to try."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # one poisonous sample kills several of these processes
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # when memory runs out, this goes and the worker stays
    with contextlib.suppress(EOFError, ConnectionError):
        request = json.loads(worker.recv_bytes())
        graph = CheckedGraph(request["graph"])
        attach_dataset(graph, load_snapshot(snapshot := worker.recv_bytes()), roots)
        for op in graph.python_calls:
            op.bundle = os.fdopen(recv_handle(worker), "rb") if op.code else None
        # Imported functions are first tried in this process, which so sees the files that they consist of.
        calls = [op for op in graph.python_calls if op.code or not request.get("learn")]
        pool = Pool(pool_setup(calls, packages.allowed, {}, roots.resolve("")), 1) if calls else None
        if request.get("learn"):
            worker.send_bytes(json.dumps(_findings_or_error(graph, packages, pool, Engine(None, threads))).encode())
            return
        report_to_parent()  # a batch waits for this trial
        restore_code(graph, packages, snapshot, pool)
        engine = Engine(Gpu(device_id) if request["with_gpu"] else None, threads)
        program = Program(graph, request["on_gpu"], receive_specs(worker))
        worker.send_bytes(b"")
        while worker.poll(_IDLE_SECONDS):
            seed, in_listing_order, rows, hung = json.loads(worker.recv_bytes())
            hangs.learn(hung)
            arrays: dict[str, Any] = {field: np.array(values) for field, values in rows.items()}
            fed = receive_inputs(worker, program, len(arrays["positions"]))
            _make(engine, program, Task(seed, **arrays, fed=fed, in_listing_order=in_listing_order))
            worker.send_bytes(json.dumps(hangs.known()).encode())


def _findings_or_error(graph: CheckedGraph, packages: Packages, pool: Pool | None, engine: Engine) -> object:
    signal.alarm(MOST_LEARNING_SECONDS)
    files_of = watch_code(packages.allowed)
    try:
        if pool:
            pool.start()
        load_code(graph, packages, pool)
        probes = list(map(_probe, graph.readers))
        learn_types(graph, engine)
    except FeedlineError as error:
        return encode_error(error)
    modules = [op.module for op in graph.imported_code]
    return Findings(dump_types(graph).decode(), files_of(modules) if modules else {}, probes)._asdict()


def _probe(reader: Reader) -> str | None:
    with blaming(reader.node.label):
        return reader.probe() if isinstance(reader, DatasetReader) else None


def _make(engine: Engine, program: Program, task: Task) -> None:
    signal.alarm(_MOST_SECONDS)
    try:
        with program.naming_samples(task):
            batch = engine.prepare(program, task)
            if engine.gpu or not program.on_gpu:
                engine.start(batch, np.empty(batch.nbytes, np.uint8)).wait()
    except DeviceError:
        if engine.gpu and engine.gpu.driver.is_broken():
            os._exit(GPU_BROKE)
    except FeedlineError:
        pass  # the worker will meet the same error, and report it
    finally:
        signal.alarm(0)
