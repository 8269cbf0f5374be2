"""Keeps a sample that killed one worker from killing the next.

A loader or a runner marks the batches that a lost worker owed it. Each is first made in a trial process. If that dies,
the batch fails with the name of the sample, as it would for a damaged file. That sample is then one of its program's
suspects, which are tried whenever they come up. So no result depends on who remembers one, and a repair clears it.
"""

import contextlib
import functools
import logging
import signal
import threading
import weakref
from dataclasses import replace
from typing import Any

import numpy as np
from numba.core.registry import cpu_target

from feedline.errors import DataError
from feedline.v1 import worker_pb2 as wire
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program
from feedline_server.graph.context import Task
from feedline_server.graph.document import blaming
from feedline_server.graph.hangs import HarmfulSampleError
from feedline_server.native.compile_activity import listen_to_forks
from feedline_server.user_code.faults import describe_exit
from feedline_server.user_code.packages import Packages
from feedline_server.worker.isolation.fork_server import Child, ForkServer
from feedline_server.worker.isolation.trial_process import (
    GPU_BROKE,
    MOST_LEARNING_SECONDS,
    Findings,
    ask_about_code,
    run_trials,
    send_program,
    send_task,
)

log = logging.getLogger("feedline.worker")


class _InconclusiveError(Exception):
    """Nothing was learnt about the batch."""


class CrashCheck:
    """Make it while the process has no threads, and has not begun to use gRPC or CUDA."""

    def __init__(self, roots: Roots, packages: Packages, threads: int | None, device_id: int) -> None:
        # Numba would do this for the first kernel of each trial process, while a trainer waits.
        cpu_target.target_context.refresh()
        listen_to_forks()
        self._fork_server = ForkServer(functools.partial(run_trials, roots, packages, threads, device_id))
        self._packages = packages
        self._trials = weakref.WeakKeyDictionary[Program, _Trials]()

    def check(self, program: Program, task: Task, suspicion: wire.Suspicion) -> None:
        """Raise DataError if the batch would kill the worker."""
        is_all_in_a_pool = len(program.graph.python_calls) == len(program.graph.operators)
        if not (suspicion or program.suspects) or is_all_in_a_pool:
            return
        rows = _suspect_rows(program, task)
        if not (suspicion or rows):
            return
        with_gpu = program.on_gpu and (suspicion == wire.SUSPICION_DEVICE or bool(rows))
        trials = self._trials.setdefault(program, _Trials(self._fork_server))
        try:
            with trials.lock:
                trials.try_rows(program, task, rows, with_gpu)
                if suspicion:
                    trials.try_batch(program, task, with_gpu)
        except (_InconclusiveError, OSError) as error:
            log.warning("a suspect batch could not be tried in a separate process, and is made here: %s", error)

    def require_allowed(self, graph: CheckedGraph) -> None:
        for op in graph.imported_code:
            with blaming(op.node.label):
                self._packages.require_allowed(op.path)

    def learn_code(self, graph: CheckedGraph, snapshot: bytes) -> Findings:
        """Have a trial process load a new version's user code, and find its types and its files."""
        process = self._fork_server.start()
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                return ask_about_code(process.connection, graph, snapshot)
        finally:
            status = process.wait()
        outcome = f"takes more than {MOST_LEARNING_SECONDS} s" if status == -signal.SIGALRM else describe_exit(status)
        paths = ", ".join(dict.fromkeys(op.path for op in graph.user_code))
        raise DataError(f"loading {paths} and trying the first samples {outcome}. The worker's log may have more.")


class _Trials:
    """One program's, which take turns in a process of their own. It does not refer to the program, and ends with it."""

    def __init__(self, fork_server: ForkServer) -> None:
        self.lock = threading.Lock()
        self._fork_server = fork_server
        self._process: Child | None = None
        self._has_gpu = False

    def try_rows(self, program: Program, task: Task, rows: list[int], with_gpu: bool) -> None:
        for row in rows:
            fed: dict[str, Any] = {value: batch.part(slice(row, row + 1)) for value, batch in task.fed.items()}
            if crash := self._crash_of(program, replace(task.part([row]), fed=fed), with_gpu):
                with program.naming_samples(task):
                    remedy = "Do not send it again" if fed else "Repair or remove it, and register the pipeline again"
                    error = HarmfulSampleError(row, f"making it {crash}. {remedy}.")
                    error.label = "the pipeline"
                    raise error

    def try_batch(self, program: Program, task: Task, with_gpu: bool) -> None:
        if not self._crash_of(program, task, with_gpu):
            return
        self.try_rows(program, task, _distinct_rows(task).tolist(), with_gpu)
        if crash := self._crash_of(program, task, with_gpu):
            raise DataError(
                f"making the batch at position {task.positions[0]:,} of epoch {task.epochs[0]} {crash}, though none of "
                "its samples does so alone. It may need more memory than there is: try a smaller batch."
            )

    def _crash_of(self, program: Program, task: Task, with_gpu: bool) -> str | None:
        """What making these rows does to a process, if it does not survive."""
        if self._process and self._has_gpu != with_gpu:
            self._end_process()
        is_new = self._process is None
        process = self._process or self._start_process(program, with_gpu)
        with contextlib.suppress(EOFError, ConnectionError):
            send_task(process.connection, task)
            return None
        status = self._end_process()
        if status == 0 and not is_new:  # it had been idle for too long
            return self._crash_of(program, task, with_gpu)
        if status in (0, -signal.SIGALRM):
            raise _InconclusiveError("it took too long" if status else "the process failed")
        if status == GPU_BROKE:
            return "breaks a CUDA context"
        return describe_exit(status)

    def _start_process(self, program: Program, with_gpu: bool) -> Child:
        self._process, self._has_gpu = self._fork_server.start(), with_gpu
        try:
            send_program(self._process.connection, program, with_gpu)
        except (EOFError, ConnectionError):
            raise _InconclusiveError(f"the process ended with status {self._end_process()} as it started") from None
        return self._process

    def _end_process(self) -> int:
        assert self._process is not None
        process, self._process = self._process, None
        return process.wait()


def _distinct_rows(task: Task) -> np.ndarray:
    return np.unique(task.first_rows())


def _suspect_rows(program: Program, task: Task) -> list[int]:
    if not (program.suspects and program.graph.readers):
        return []
    rows = _distinct_rows(task)
    return rows[np.isin(program.entries(task)[:, rows], list(program.suspects)).any(axis=0)].tolist()
