"""Which workers a loader takes, and how it spreads its steps over them. Time is simulated."""

import collections
import contextlib
import math
import random
import socket
import sys
import types
from unittest import mock

import numpy as np
import pytest

import feedline
from feedline._core.deadline import Deadline
from feedline._core.order import Rows
from feedline._fetch.crash_suspects import CrashSuspects
from feedline._fetch.faults import LeftOut
from feedline._fetch.latency import Latency
from feedline._fetch.pool import WorkerPool
from feedline._fetch.stream import WorkerStream
from feedline._fetch.worker_watcher import WorkerWatcher
from feedline._service.worker_ranking import Preference, job_number
from feedline._transport.chunks import decode_chunk, encode_chunk
from feedline._transport.compile_watch import CompileWatch
from feedline._transport.connection import Arrival
from feedline.v1 import worker_pb2 as wire


def fleet(here=0, elsewhere=0, device="cpu"):
    hosts = [socket.gethostname()] * here + ["elsewhere"] * elsewhere
    return [
        {"address": f"w{n}", "host": host, "device": device, "gpu_uuid": f"GPU-{n}"} for n, host in enumerate(hosts)
    ]


def chosen(workers, rank=0, world_size=1, most=None, gpu=None):
    return Preference(workers[0]["device"], gpu, rank, world_size, most).chosen(workers)


@pytest.mark.parametrize("most", [None, 8])
def test_a_trainer_whose_gpu_has_a_worker_uses_no_other(most):
    assert chosen(fleet(4, 4, "gpu"), gpu="GPU-2", most=most) == ["w2"]


def test_the_own_host_comes_first_and_a_sidecar_is_enough():
    assert chosen(fleet(1, 9)[::-1])[0] == "w0"
    assert chosen(fleet(1, 7), rank=5, world_size=8) == ["w0"]
    assert len(chosen(fleet(1, 7), rank=5, world_size=8, most=3)) == 3


def test_one_kind_only():
    assert chosen(fleet(1) + fleet(0, 3, "gpu")[1:]) == ["w0"]


@pytest.mark.parametrize(
    ("workers", "ranks", "each"), [(1, 8, 1), (2, 1, 2), (8, 64, 2), (12, 4, 3), (64, 16, 4), (5, 7, 2)]
)
def test_ranks_share_the_workers_evenly(workers, ranks, each):
    choices = [chosen(fleet(0, workers), rank, ranks) for rank in range(ranks)]
    load = collections.Counter(address for choice in choices for address in choice)
    assert {len(set(choice)) for choice in choices} == {each}
    assert len(load) == workers and max(load.values()) - min(load.values()) <= 1


def test_the_cap():
    assert [len(chosen(fleet(0, 20), most=most)) for most in (None, 1, 9, 99)] == [4, 1, 9, 20]


@pytest.mark.parametrize(("listed", "opened"), [(slice(None), ["w1", "w2"]), (slice(1, None), [])])
def test_a_list_that_lacks_a_worker_in_use_changes_nothing(listed, opened):
    def stream(worker):
        return mock.Mock(address=worker["address"], ending=None, leaving=False, latency=Latency())

    watcher = WorkerWatcher(mock.Mock(), Preference("cpu", None, 0, 1, None), stream, stream(fleet(1)[0]), LeftOut(1))
    watcher.start(fleet(3)[listed], patience=60)
    watcher.stop()
    assert sorted(found.address for found in watcher.found) == opened


class SimulatedWorker:
    """The connection to a worker that makes one batch after another. Like a real one, it allows only its credits."""

    opened = wire.Opened(credits=4)

    def __init__(self, simulation, seconds):
        self.simulation, self.seconds, self.address = simulation, seconds, f"w{len(simulation.workers)}"
        self.making, self.slots = [], set()
        self.stream = WorkerStream(self, mock.Mock(), simulation, types.SimpleNamespace(latest=None), set())

    def send(self, fetch=None, cancel=None):
        self.simulation.before_message()
        if fetch is None:
            self.making = []
        else:
            assert len(self.making) < self.opened.credits
            began = self.making[-1][0] if self.making else self.simulation.now
            self.making.append((began + self.seconds, fetch))

    def finish(self):
        _, fetch = self.making.pop(0)
        if self.simulation.fails():
            self.stream._record(fetch.ticket, wire.Failure(type="DataError"))
        else:
            self.slots.add(fetch.ticket)
            self.stream._receive(wire.Batch(ticket=fetch.ticket, size=fetch.start), 0.0)

    def receive(self, batch, seconds, upload):
        return Arrival(batch, None, lambda: self.skip(batch), seconds)

    def compile_watch(self, deadline):
        return CompileWatch(self.address, lambda on_answer: on_answer(False), deadline)

    def skip(self, batch):
        self.slots.remove(batch.ticket)

    def abort(self):
        self.making, self.stream.ending = [], feedline.UnavailableError("lost")


class Simulation:
    """Real streams without their threads. It is also their wake-up event. A batch's size is its first position."""

    def __init__(self, monkeypatch, *seconds):
        self.now, self.workers, self.step = 0.0, [], 0
        self.fails = self.before_message = self.set = self.clear = lambda: None
        for module in ("latency", "scheduler", "pool", "stream"):
            monkeypatch.setattr(f"feedline._fetch.{module}.time", types.SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(WorkerStream, "_receive_loop", lambda _: None)
        monkeypatch.setattr(WorkerStream, "hurry", lambda _: None)  # no thread would end it
        self.watcher = mock.Mock(found=collections.deque(), chosen=[])
        for each in seconds:
            self.add(each)
        first, self.suspects = self.watcher.found.popleft(), CrashSuspects()
        self.pool = WorkerPool(first, self.watcher, collections.Counter(), self.suspects, mock.Mock())

    def wait(self, seconds):
        moment = min([self.now + seconds + 1e-9, *(worker.making[0][0] for worker in self.workers if worker.making)])
        assert moment < math.inf
        self.run_until(moment)

    def add(self, seconds):
        self.workers.append(SimulatedWorker(self, seconds))
        self.watcher.found.append(self.workers[-1].stream)

    def lose(self, worker):
        worker.abort()

    def run_until(self, moment):
        while due := [worker for worker in self.workers if worker.making and worker.making[0][0] <= moment]:
            worker = min(due, key=lambda worker: worker.making[0][0])
            self.now = worker.making[0][0]
            worker.finish()
        self.now = moment

    def take(self, period=2**62):
        """The order repeats itself after `period` steps."""
        window = [Rows(0, 0, (self.step + ahead) % period, 1) for ahead in range(self.pool.horizon + 1)]
        arrival, _ = self.pool.receive(window, Deadline(math.inf))
        assert arrival.batch.size == window[0].start
        arrival.release()
        self.pool.prefetch(window[1:])
        self.step += 1

    def rate(self, steps, step_seconds=0.0):
        return steps / sum(self.times(steps, step_seconds))

    def times(self, steps, step_seconds=0.0):
        for _ in range(steps):
            started = self.now
            self.take()
            self.run_until(self.now + step_seconds)
            yield self.now - started


@pytest.mark.parametrize("rates", [[10, 10], [10, 5], [3, 10], [10, 1], [0.1, 10], [10, 10, 10, 10], [20, 3, 10, 7]])
def test_the_rates_of_workers_add_up(monkeypatch, rates):
    simulation = Simulation(monkeypatch, *(1 / rate for rate in rates))
    simulation.rate(40)
    assert simulation.rate(200) > 0.93 * sum(rates)


def test_a_newcomer_that_is_slow_to_start_stalls_nothing(monkeypatch):
    simulation = Simulation(monkeypatch, 0.1)
    simulation.rate(10)
    simulation.add(5.0)
    assert simulation.rate(1) > 9.9
    simulation.workers[1].seconds = 0.1
    assert min(simulation.rate(5) for _ in range(14)) > 9
    assert simulation.rate(100) > 19


def test_a_worker_that_slows_down_is_left_and_later_tried_again(monkeypatch):
    simulation = Simulation(monkeypatch, 0.1, 0.1)
    simulation.rate(40, step_seconds=0.2)
    simulation.workers[0].seconds = 4.0
    simulation.rate(40)
    assert simulation.rate(100) > 9.5
    simulation.workers[0].seconds = 0.1
    simulation.rate(250)
    assert simulation.rate(100) > 19


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_worker_that_freezes_costs_one_wait_and_is_used_again_once_it_answers(monkeypatch, frozen):
    simulation = Simulation(monkeypatch, 0.1, 0.1)
    simulation.rate(40)
    worker = simulation.workers[frozen]
    worker.seconds = 6.0
    waits = sorted(simulation.times(60))
    assert 2 < waits[-1] < 2.5 and waits[-2] < 0.2
    worker.seconds = 0.1
    simulation.rate(400)
    assert simulation.rate(100) > 19


def test_a_batch_that_is_only_slow_is_not_begun_again_and_again(monkeypatch):
    simulation = Simulation(monkeypatch, *[0.1] * 4)
    simulation.rate(40)
    for worker in simulation.workers:
        worker.seconds = 30.0
    assert max(simulation.times(40)) < 61
    assert simulation.rate(100) > 0.9 * 4 / 30


@pytest.mark.parametrize("seed", range(12))
def test_no_fault_gives_a_wrong_batch_spends_a_credit_twice_or_loses_a_slot(monkeypatch, seed):
    rng = random.Random(seed)
    simulation = Simulation(monkeypatch, *[0.1] * rng.randint(1, 4))
    period = rng.choice([3, 1000])  # a short one has equal batches on their way at once

    def sometimes_interrupt():
        if sys.exception() is None and rng.random() < 0.02:
            raise KeyboardInterrupt

    simulation.fails, simulation.before_message = lambda: rng.random() < 0.03, sometimes_interrupt
    for _ in range(300):
        live = [worker for worker in simulation.workers if not worker.stream.ending]
        match rng.randrange(30):
            case 0:
                simulation.step = rng.randrange(1000)
            case 1 if len(live) < 5:
                simulation.add(0.1)
            case 2 if len(live) > 1:
                simulation.lose(rng.choice(live))
            case 3 | 4 | 5:
                rng.choice(live).seconds = rng.choice([0.01, 0.1, 3, 20])
            case 6:
                simulation.run_until(simulation.now + 5)
        with contextlib.suppress(KeyboardInterrupt, feedline.DataError):
            simulation.take(period)
    assert simulation.pool._delivered.total() > 200
    assert all(len(stream.connection.slots) <= stream.ready for stream in simulation.pool.streams)


def test_a_lost_worker_casts_suspicion_only_on_what_it_had_yet_to_answer(monkeypatch):
    simulation = Simulation(monkeypatch, 1.0)
    simulation.take()  # steps 1 to 4 are on their way
    simulation.run_until(2.5)
    simulation.pool.prefetch([Rows(0, 0, 20, 1)])
    simulation.lose(simulation.workers[0])
    simulation.step = 20
    with pytest.raises(feedline.UnavailableError):
        simulation.take()
    assert [start for start in range(30) if simulation.suspects.level(Rows(0, 0, start, 1))] == [2, 3, 4, 20]


def test_new_batches_are_tried_too_until_the_lost_ones_have_come(monkeypatch):
    simulation = Simulation(monkeypatch, 1.0, 1.0)
    simulation.rate(20)
    lost, left = simulation.workers
    simulation.lose(lost)
    last = max(rows.start for rows, _ in lost.stream.unanswered)
    with mock.patch.object(left.stream, "ask", wraps=left.stream.ask) as ask:
        simulation.rate(20)
    marked = [step for (step, _, suspicion), _ in ask.call_args_list if suspicion]
    assert marked == list(range(marked[0], last + left.stream.credits))


@pytest.mark.parametrize("size", [0, 1, 127, 128, 129, 16383, 16384, 1 << 20, 1 << 21])
def test_chunks_are_what_protobuf_reads_and_writes(size):
    data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    assert wire.ReadResponse.FromString(encode_chunk(data)).data == data.tobytes()
    message = wire.ReadResponse(data=data.tobytes()).SerializeToString()
    for received in (message, message + b"\x10\x01"):  # the second has a field that is not known yet
        assert decode_chunk(received).tobytes() == data.tobytes()


def test_jobs_spread_over_a_large_fleet_and_the_ranks_of_each_stay_apart():
    workers, used = fleet(16), set()
    for version, seed in [(f"{number:016x}", 0) for number in range(12)] + [("a", seed) for seed in range(12)]:
        job = job_number(version, seed)
        first, second = (set(Preference("cpu", None, rank, 2, None, job).chosen(workers)) for rank in range(2))
        assert len(first | second) == 8
        used |= first
    assert len(used) == 16
