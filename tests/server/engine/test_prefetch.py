import threading
from types import SimpleNamespace

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._core.order import Rows
from feedline._core.settings import QueueDepth
from feedline_server.engine.admission import Admission
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.engine.local import LocalJob
from feedline_server.engine.prefetch import Prefetcher
from tests.harness.service import eventually


@pytest.mark.parametrize("depth", [QueueDepth(1, 1), QueueDepth(3, 2), QueueDepth(1, 4)], ids=str)
def test_each_queue_fills_to_its_depth_and_no_further(depth):
    pipeline = feedline.Pipeline(1, seed=0)
    pipeline.set_outputs(fn.random.uniform())
    engine, program = Engine(None, 1), Program(CheckedGraph(pipeline.to_dict()), on_gpu=False)
    prepared, started, before = [], [], set(threading.enumerate())

    def prepare():
        prepared.append(1)
        return engine.prepare(program, task_for([Rows(0, 0, 0, 1)]))

    def destination(nbytes):
        started.append(1)
        return SimpleNamespace(target=lambda: np.empty(nbytes, np.uint8))

    prefetcher, jobs = Prefetcher(engine, Admission(depth, destination)), [LocalJob(prepare, []) for _ in range(20)]
    threads = set(threading.enumerate()) - before
    for job in jobs:
        prefetcher.admission.add(job)
    for taken in range(4):
        if taken:
            assert prefetcher.take() is jobs[taken - 1]
            prefetcher.finish(jobs[taken - 1])
        eventually(lambda taken=taken: len(prepared) >= taken + sum(depth) and len(started) >= taken + depth.gpu_size)
    prefetcher.admission.stop()
    for thread in threads:
        thread.join()
    assert (len(prepared), len(started)) == (3 + sum(depth), 3 + depth.gpu_size)


@pytest.mark.parametrize("serial", [False, True])
def test_host_stages_overlap_unless_they_are_serial(serial):
    last_has_ended, threads = threading.Event(), []

    def prepare(ticket):
        threads.append(threading.current_thread())
        if ticket == 2:
            last_has_ended.set()
        assert serial or last_has_ended.wait(60)
        raise feedline.DataError(ticket)

    prefetcher = Prefetcher(Engine(None, 1), Admission(QueueDepth(3, 1), None, 1 if serial else 3))
    for ticket in range(3):
        prefetcher.admission.add(LocalJob(lambda ticket=ticket: prepare(ticket), []))
    for ticket in range(3):
        job = prefetcher.take()
        assert job.error.args == (ticket,)
        prefetcher.finish(job)
    assert len(set(threads)) == (1 if serial else 3)
    prefetcher.admission.stop()
    for thread in threads:
        thread.join()


def test_an_in_process_source_is_called_on_one_thread():
    threads = set()

    def source(step):
        threads.add(threading.current_thread())
        return [np.int32(step)]

    pipeline = feedline.Pipeline(1, prefetch_queue_depth=4)
    pipeline.set_outputs(fn.external_source(source))
    assert [pipeline.run()[0].as_array().item() for _ in range(30)] == list(range(30))
    assert len(threads) == 1
