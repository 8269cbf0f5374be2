import threading
from types import SimpleNamespace

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._order import Rows
from feedline._settings import QueueDepth
from feedline_server.engine.analysis import CheckedGraph
from feedline_server.engine.core import Engine
from feedline_server.engine.prefetch import Prefetcher
from feedline_server.engine.program import Program, task_for
from tests.service.harness import eventually


@pytest.mark.parametrize("depth", [QueueDepth(1, 1), QueueDepth(3, 2), QueueDepth(1, 4)], ids=str)
def test_each_queue_fills_to_its_depth_and_no_further(depth):
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.random.uniform())
    engine, program = Engine(None, 1), Program(CheckedGraph(pipeline.to_dict()), on_gpu=False)
    prepared, started, before = [], [], set(threading.enumerate())

    def prepare():
        prepared.append(1)
        return engine.prepare(program, task_for([Rows(0, 0, 0, 1)]))

    def acquire(nbytes):
        started.append(1)
        return SimpleNamespace(target=np.empty(nbytes, np.uint8))

    prefetcher = Prefetcher(engine, depth, acquire)
    threads = set(threading.enumerate()) - before
    for ticket in range(20):
        prefetcher.submit(ticket, prepare)
    for taken in range(4):
        if taken:
            assert prefetcher.take().ticket == taken - 1
        eventually(lambda taken=taken: len(prepared) >= taken + sum(depth))
    prefetcher.stop()
    for thread in threads:
        thread.join()
    assert (len(prepared), len(started)) == (3 + sum(depth), 3 + depth.gpu_size)
