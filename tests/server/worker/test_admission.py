"""When a loader's batches start, and the memory that they hold. The streams run in this process."""

import collections
import concurrent.futures
import contextlib
import queue
import random
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._core.settings import QueueDepth
from feedline.v1 import worker_pb2 as wire
from feedline_server.data.storage.roots import Roots
from feedline_server.engine import core
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import Program
from feedline_server.engine.fair_share import LaunchLimit
from feedline_server.graph.context import SampleError
from feedline_server.worker import admission
from feedline_server.worker.memory import budget, cost
from feedline_server.worker.rpc.feed import queue_depth, serve_feed
from feedline_server.worker.settings import WorkerSettings
from feedline_server.worker.state import WorkerState
from feedline_server.worker.transport import grpc
from tests.harness.service import eventually

KIB = 1024
SPARE = admission.SPARE_SLOTS


class Worker:
    """Sample n is a file of `sizes[n]` bytes, each of them n. The kernels fail on those in `bad`.

    Attributes:
        overdrafts: Each allocation after which more memory existed than was set aside.
        launched: The first position of each batch whose kernels were started.
    """

    def __init__(self, folder, patch, sizes, depth, bad=(), **settings):
        self.sizes, self.bad = sizes, bad
        self.overdrafts, self.launched, self.checks = [], [], {}
        for number, size in enumerate(sizes):
            (folder / str(number)).write_bytes(bytes([number]) * size)
        pipeline = feedline.Pipeline(1, prefetch_queue_depth=depth)
        pipeline.set_outputs(fn.copy(fn.readers.file(files=[str(folder / str(n)) for n in range(len(sizes))])[0]))
        graph = CheckedGraph(pipeline.to_dict())
        list_dataset(graph, Roots())
        program = Program(graph, on_gpu=False)
        self.state = WorkerState(None, Roots(), None, WorkerSettings(threads=2, **settings), self._check)
        self._live, self._start = weakref.WeakValueDictionary(), self.state.engine.start
        patch.setattr(self.state.versions, "using", lambda *_: contextlib.nullcontext(program))
        patch.setattr(self.state.engine, "start", self._start_or_fail)
        patch.setattr(core, "host_block", self._counted(core.host_block))
        patch.setattr(grpc, "mapped_bytes", self._counted(grpc.mapped_bytes))

    def _check(self, program, task, suspicion):
        self.checks.get(int(task.positions[0]), lambda: None)()

    def _start_or_fail(self, batch, destination):
        def fail():
            raise SampleError(0, "it is bad.")

        self.launched.append(position := int(batch.task.positions[0]))
        return SimpleNamespace(wait=fail, cancel=int) if position in self.bad else self._start(batch, destination)

    def _counted(self, allocate):
        def counted(nbytes):
            memory = allocate(nbytes)
            with self.state.memory._lock:
                self._live[id(memory)], used = memory, self.state.memory.used
                live = sum(each.nbytes for each in self._live.values())
            if live > used:
                self.overdrafts.append((live, used))
            return memory

        return counted


class Loader(contextlib.AbstractContextManager):
    """Speaks the protocol. Its batches have one sample each."""

    def __init__(self, worker, on_error=wire.ON_ERROR_UNSPECIFIED):
        self._worker, self.held = worker, collections.deque()
        self._requests, self.answers = queue.SimpleQueue(), queue.SimpleQueue()
        self.send(open=wire.Open(pipeline="files", on_error=on_error))
        self.send(start=wire.Start(transport=wire.TRANSPORT_GRPC))
        stream = serve_feed(iter(self._requests.get, None), worker.state)
        self.credits = next(stream).opened.credits
        self._sender = threading.Thread(target=lambda: list(map(self.answers.put, stream)), daemon=True)
        self._sender.start()

    def __exit__(self, *_):
        self._requests.put(None)
        self._sender.join(60)
        assert not self._sender.is_alive()

    def send(self, **message):
        self._requests.put(wire.FeedRequest(**message))

    def fetch(self, *positions):
        for position in positions:
            self.send(fetch=wire.Fetch(ticket=position, start=position, count=1))

    def release(self):
        self.send(release=wire.Release(slot=self.held.popleft()))

    def receive(self, keep=0):
        """The next batch's position, once its bytes have been checked."""
        answer, worker = self.answers.get(timeout=60), self._worker
        assert answer.HasField("batch"), answer.failure.message
        batch, (index,) = answer.batch, np.frombuffer(answer.batch.indices, np.int64)
        data = worker.state.transports.grpc.read(wire.ReadRequest(secret=batch.segment.secret, size=batch.size))
        assert data.tobytes() == bytes([index]) * worker.sizes[index]
        assert index not in worker.bad and (index == batch.ticket or batch.ticket in worker.bad)
        del data
        self.held.append(batch.slot)
        while len(self.held) > keep:
            self.release()
        return batch.ticket

    def read(self, *positions, keep=0):
        self.fetch(*positions)
        assert tuple(self.receive(keep) for _ in positions) == positions

    def is_kept_waiting(self):
        with contextlib.suppress(queue.Empty):
            self.answers.put(self.answers.get(timeout=0.05))
            return False
        return True


@pytest.fixture
def start(tmp_path, monkeypatch):
    # Without these allowances, the budget has no slack that would hide an allocation.
    monkeypatch.setattr(cost, "_STREAM_BYTES", 0)
    monkeypatch.setattr(grpc, "_MOST_CHUNK_BYTES", 0)
    workers = []
    yield lambda *args, **more: workers.append(Worker(tmp_path, monkeypatch, *args, **more)) or workers[-1]
    for worker in workers:
        worker.state.close()
        assert not worker.overdrafts and worker.state.memory.used == 0


@pytest.fixture
def pauses(monkeypatch):
    """The position of each batch that has had to wait for memory."""
    positions, wait = [], admission.LoaderAdmission.wait_for_room

    def noted(self, job, *args, **more):
        positions.append(job.ticket)
        wait(self, job, *args, **more)

    monkeypatch.setattr(admission.LoaderAdmission, "wait_for_room", noted)
    return positions


def minimum_for(nbytes):
    """Twice for the host stage, and three slots with a quarter to spare."""
    return int(5.75 * nbytes) + 16 * KIB


@pytest.mark.parametrize("seed", range(4))
def test_loaders_that_come_and_go_get_their_batches_within_a_tight_budget(start, pauses, seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 400 * KIB if draw.random() < 0.15 else 40 * KIB) for _ in range(100)]
    # Just enough to refuse none of three loaders. Trying a stand-in takes its bytes once more.
    memory = int(2.25 * 3 * (minimum_for(max(sizes)) + max(sizes)))
    worker = start(sizes, 8, set(draw.sample(range(100), 8)), memory=memory)

    def train(draw):
        for _ in range(8):
            with Loader(worker, wire.ON_ERROR_SKIP) as loader:
                upcoming, asked = draw.choice([0, 0, 20, 40]), collections.deque()
                for _ in range(draw.randint(1, 40)):
                    while len(asked) < loader.credits and upcoming < len(sizes):
                        loader.fetch(upcoming)
                        asked.append(upcoming)
                        upcoming += 1
                    if not asked:
                        break
                    position = loader.receive(keep=draw.randint(0, SPARE))
                    if position >= asked[0]:  # not one that was on its way when it was withdrawn
                        assert position == asked.popleft()
                    if draw.random() < 0.05:
                        loader.send(cancel=wire.Cancel())
                        asked.clear()

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(train, [random.Random(draw.random()) for _ in range(3)]))
    assert pauses and worker.state.sharing.hits


def test_later_batches_give_their_memory_to_one_that_fits_only_alone(start):
    small, large = 100 * KIB, 1000 * KIB
    worker = start([small, large, *[small] * 8], {"cpu_size": 8, "gpu_size": 1}, memory=minimum_for(large))
    worker.checks[1] = lambda: eventually(lambda: worker.state.sharing.computed == 9)
    with Loader(worker) as loader:
        loader.read(0)
        loader.read(*range(1, 10))
    assert worker.state.sharing.computed > 10


def test_a_batch_is_made_again_while_later_ones_are_paused_on_every_host_thread(start, pauses):
    small, large = 10 * KIB, 1000 * KIB
    sizes = [small, small, *[large] * 4, *[small] * 90]
    worker = start(sizes, 4, bad={1}, memory=minimum_for(large) + 20 * small)
    start_kernels, begun = worker.state.engine.start, set()
    for position in range(2, 6):  # none may pause before all have begun, since no batch overtakes a paused one
        worker.checks[position] = lambda position=position: begun.add(position) or eventually(lambda: len(begun) == 4)

    def start_late(batch, destination):
        if batch.task.positions[0] == 1:
            eventually(lambda: len(pauses) >= 4)
        return start_kernels(batch, destination)

    worker.state.engine.start = start_late
    with Loader(worker, wire.ON_ERROR_SKIP) as loader:
        loader.read(0)
        loader.read(*range(1, 6))


def test_a_loader_that_waits_for_memory_does_not_hold_up_another_that_wants_its_batch(start, pauses):
    small, large = 10 * KIB, 1000 * KIB
    worker = start([*[small] * 8, large], 4, memory=minimum_for(large) + 100 * small)
    with Loader(worker) as stalled, Loader(worker) as other:
        stalled.read(*range(4 + SPARE), keep=99)
        stalled.fetch(6, 7, 8)
        eventually(lambda: pauses == [8])
        other.read(8)


def test_later_batches_leave_a_slot_for_a_shared_one_that_met_a_bad_sample(start):
    worker = start([KIB] * 100, {"cpu_size": 4, "gpu_size": 2}, bad={1})
    worker.checks[1] = lambda: eventually(lambda: {2, 3, 4, 5} <= set(worker.launched))
    with Loader(worker, wire.ON_ERROR_SKIP) as loader, Loader(worker, wire.ON_ERROR_SKIP) as other:
        other.read(0)
        loader.read(0)
        loader.read(*range(1, 6))


def test_a_refused_loader_gives_back_what_it_got_for_that_batch(start, monkeypatch):
    monkeypatch.setattr(budget, "_WAIT_SECONDS", 0)
    worker = start([KIB, 1000 * KIB], 1, memory=3000 * KIB)
    with Loader(worker) as loader:
        loader.read(0)
        loader.fetch(1)
        assert "it is too large" in loader.answers.get(timeout=60).failure.message
        assert worker.state.memory.used < 100 * KIB
        loader.read(0)


def test_among_others_on_a_gpu_a_loader_launches_two_batches_and_can_make_one_again(start):
    worker, go = start([KIB] * 50, 4, bad={1}), threading.Event()
    worker.state.launch_limit = launches = LaunchLimit(2)
    start_kernels = worker.state.engine.start

    def start_slowly(batch, destination):
        work = start_kernels(batch, destination)
        return SimpleNamespace(wait=lambda: go.wait(60) and work.wait(), cancel=work.cancel)

    worker.state.engine.start = start_slowly
    with Loader(worker, wire.ON_ERROR_SKIP) as loader:
        go.set()
        loader.read(0)
        go.clear()
        loader.fetch(1, 2, 3, 4)
        eventually(lambda: worker.launched == [0, 1, 2, 3, 4])  # alone, it fills the GPU
        launches.add("another")
        go.set()
        assert [loader.receive() for _ in range(4)] == [1, 2, 3, 4]
        go.clear()
        loader.fetch(5, 6, 7, 8)
        eventually(lambda: worker.launched[-1] == 6)
        assert loader.is_kept_waiting() and worker.launched[-1] == 6
        go.set()
        assert [loader.receive() for _ in range(4)] == [5, 6, 7, 8]


def slots_for(burst):
    return queue_depth(QueueDepth(1, 1), False, burst).gpu_size + SPARE


@pytest.mark.parametrize("burst", [1, 2, 5])
def test_a_burst_starts_when_its_slots_are_free_and_the_loader_still_has_a_batch(start, monkeypatch, burst):
    monkeypatch.setattr(admission, "_MOST_SECONDS_FOR_A_BURST", 100)
    with Loader(start([KIB] * 8, 1, burst=burst)) as loader:
        for position in range(slots_for(burst)):
            loader.read(position, keep=99)
        for _ in range(3):
            loader.fetch(*range(burst))
            for _ in range(burst):
                assert loader.is_kept_waiting() and len(loader.held) > SPARE
                loader.release()
            assert [loader.receive(keep=99) for _ in range(burst)] == list(range(burst))


def test_a_loader_that_keeps_up_is_not_made_to_wait_for_a_burst(start, monkeypatch):
    monkeypatch.setattr(admission, "_MOST_SECONDS_FOR_A_BURST", 100)
    worker, go, count = start([KIB] * 8, 1, burst=4), threading.Event(), slots_for(4)
    start_kernels = worker.state.engine.start

    def start_slowly(batch, destination):
        work = start_kernels(batch, destination)
        return SimpleNamespace(wait=lambda: go.wait(60) and work.wait(), cancel=work.cancel)

    with Loader(worker) as loader:
        loader.read(*range(SPARE + 1), keep=99)
        worker.state.engine.start = start_slowly
        loader.fetch(*range(SPARE + 1, count + 1))
        eventually(lambda: len(worker.launched) == count)
        loader.release()
        try:
            eventually(lambda: len(worker.launched) == count + 1)
        finally:
            go.set()
