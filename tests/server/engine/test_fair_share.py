"""Fair shares on the CPU's threads, on those that read, and on a GPU."""

import concurrent.futures
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._core.order import Rows
from feedline_server.engine import fair_share
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.engine.read_threads import ReadHistory, ReadThreads
from tests.harness.service import eventually


@pytest.fixture
def serve(monkeypatch):
    """Runs (consumer, seconds) pieces, all waiting at once, on one thread with a clock that only they move."""
    clock, pool = SimpleNamespace(now=0), fair_share.FairPool(1, "test")
    monkeypatch.setattr(fair_share, "thread_time", lambda: clock.now)
    queues = {name: pool.queue() for name in "ab-"}

    def run(pieces):
        order, all_waiting = [], threading.Event()

        def work(name, seconds):
            order.append(name)
            clock.now += seconds

        queues["-"].submit(all_waiting.wait)
        futures = [queues[name].submit(work, name, seconds) for name, seconds in pieces]
        all_waiting.set()
        concurrent.futures.wait(futures)
        return "".join(order)

    return run


def test_a_deep_queue_of_long_pieces_gets_no_more_time_than_another(serve):
    assert serve([("a", 3)] * 5 + [("b", 1)] * 6) == "abbbabbbaaa"


def test_a_pause_earns_no_credit(serve):
    serve([("a", 1)] * 50)
    assert "bbb" not in serve([("a", 1)] * 8 + [("b", 1)] * 8)


def test_a_batch_overtakes_the_queue_of_a_consumer_that_has_had_more_time():
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.constant(idata=[7]))
    engine, program = Engine(None, 1), Program(CheckedGraph(pipeline.to_dict()), on_gpu=False)
    greedy, modest, started, ended = engine.workspace(), engine.workspace(), threading.Event(), threading.Event()
    batch, result = engine.prepare(program, task_for([Rows(0, 0, 0, 1)]), modest), np.zeros(4, np.uint8)
    greedy.queue.submit(lambda: started.wait() and setattr(greedy.queue, "seconds", 10))
    greedy.queue.submit(ended.wait)
    try:
        engine.start(batch, result)
        started.set()
        eventually(lambda: result[0] == 7)
    finally:
        started.set()
        ended.set()


def test_a_piece_that_fails_or_is_cancelled_leaves_the_next_alone():
    pool, go, ran = fair_share.FairPool(1, "test"), threading.Event(), []
    queue, other = pool.queue(), pool.queue()
    other.submit(go.wait)
    failed, cancelled, last = queue.submit(int, "x"), queue.submit(ran.append, 1), queue.submit(ran.append, 2)
    assert cancelled.cancel()
    go.set()
    last.result(60)
    assert isinstance(failed.exception(), ValueError) and ran == [2]


def test_reads_go_on_while_anothers_storage_hangs():
    reads, hanging, recovered = ReadThreads(2), [], threading.Event()

    def hang(rows):
        hanging.append(rows)
        return float(recovered.wait())

    with concurrent.futures.ThreadPoolExecutor(7) as threads:
        try:
            for _ in range(6):
                threads.submit(reads.run, hang, 64, ReadHistory())
            eventually(lambda: len(hanging) == 6 + 32)
            counts = np.zeros(64, int)

            def read(rows, counts=counts):
                counts[rows] += 1
                return 0.0

            threads.submit(reads.run, read, 64, ReadHistory()).result(60)
            assert (counts == 1).all()
            memory = weakref.ref(counts)
            del read, counts
            eventually(lambda: memory() is None)
        finally:
            recovered.set()


def test_a_consumer_fills_the_gpu_only_while_it_is_alone():
    launches = fair_share.LaunchLimit(2)
    for consumer in "aaaabb":
        launches.add(consumer, wait=True)
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        next_launch = threads.submit(launches.add, "a", wait=True)
        try:
            for _ in range(2):
                launches.remove("a")
                assert not concurrent.futures.wait([next_launch], 0.02).done
        finally:
            launches.remove("a")
        next_launch.result(60)
