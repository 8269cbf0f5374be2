"""Which workers a loader takes, and how it spreads its steps over them. Time is simulated."""

import collections
import math
import socket
import types
from unittest import mock

import numpy as np
import pytest

from feedline._core.deadline import Deadline
from feedline._core.order import Rows
from feedline._fetch.crash_suspects import CrashSuspects
from feedline._fetch.latency import Latency
from feedline._fetch.pool import WorkerPool
from feedline._fetch.worker_watcher import WorkerWatcher
from feedline._service.worker_ranking import Preference, job_number
from feedline._transport.chunks import decode_chunk, encode_chunk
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

    watcher = WorkerWatcher(mock.Mock(), Preference("cpu", None, 0, 1, None), stream, stream(fleet(1)[0]), [])
    watcher.start(fleet(3)[listed], patience=60)
    watcher.stop()
    assert sorted(found.address for found in watcher.found) == opened


class SimulatedStream:
    """Its worker makes one batch after another. Like a real one, it cannot be asked beyond its credits."""

    credits, ending, leaving, mismatches = 4, None, False, ()

    def __init__(self, clock, seconds):
        self.address, self.latency, self.seconds = f"w{len(clock.streams)}", Latency(), seconds
        self.wakeup = clock
        self.clock, self.making, self.inbox, self.asked, self.done_at = clock, [], [], 0, 0.0

    @property
    def has_credit(self):
        return len(self.making) + len(self.inbox) < self.credits

    def ask(self, rows, suspicion=0, trial=False):
        assert self.has_credit
        self.latency.asked(len(self.inbox) > 1, afresh=trial)
        self.done_at = max(self.done_at, self.clock.now) + self.seconds
        self.making.append((self.done_at, None if trial else rows))
        self.asked += not trial

    def withdraw(self):
        self.making, self.inbox, self.asked, self.done_at = [], [], 0, 0.0
        self.latency.withdrawn()

    @property
    def ready(self):
        return bool(self.inbox)

    def receive(self):
        self.asked -= 1
        return self.inbox.pop(0)


class Simulation:
    """It is also the streams' wake-up event."""

    def __init__(self, monkeypatch, *seconds):
        self.now, self.streams, self.step = 0.0, [], 0
        for module in ("latency", "scheduler", "pool"):
            monkeypatch.setattr(f"feedline._fetch.{module}.time", types.SimpleNamespace(monotonic=lambda: self.now))
        self.watcher = types.SimpleNamespace(found=collections.deque(), chosen=[], refresh_now=lambda: None)
        for each in seconds:
            self.add(each)
        first = self.watcher.found.popleft()
        self.pool = WorkerPool(
            first, self.watcher, lambda _: mock.Mock(), collections.Counter(), CrashSuspects(), mock.Mock()
        )

    def clear(self):
        pass

    def wait(self, seconds):
        moment = min([self.now + seconds + 1e-9, *(stream.making[0][0] for stream in self.streams if stream.making)])
        assert moment < math.inf
        self.run_until(moment)

    def add(self, seconds):
        self.streams.append(SimulatedStream(self, seconds))
        self.watcher.found.append(self.streams[-1])

    def run_until(self, moment):
        while due := [stream for stream in self.streams if stream.making and stream.making[0][0] <= moment]:
            stream = min(due, key=lambda stream: stream.making[0][0])
            self.now, rows = stream.making.pop(0)
            stream.latency.answered(bool(stream.inbox), failed=False)
            stream.inbox += [rows] if rows else []
        self.now = moment

    def rate(self, steps, step_seconds=0.0):
        return steps / sum(self.times(steps, step_seconds))

    def times(self, steps, step_seconds=0.0):
        for _ in range(steps):
            started = self.now
            window = [Rows(0, 0, self.step + ahead, 1) for ahead in range(self.pool.horizon + 1)]
            assert self.pool.receive(window, Deadline(math.inf))[0] == window[0]
            self.pool.prefetch(window[1:])
            self.run_until(self.now + step_seconds)
            self.step += 1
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
    simulation.streams[1].seconds = 0.1
    assert min(simulation.rate(5) for _ in range(14)) > 9
    assert simulation.rate(100) > 19


def test_a_worker_that_slows_down_is_left_and_later_tried_again(monkeypatch):
    simulation = Simulation(monkeypatch, 0.1, 0.1)
    simulation.rate(40, step_seconds=0.2)
    simulation.streams[0].seconds = 4.0
    simulation.rate(40)
    assert simulation.rate(100) > 9.5
    simulation.streams[0].seconds = 0.1
    simulation.rate(250)
    assert simulation.rate(100) > 19


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_worker_that_freezes_costs_one_wait_and_is_used_again_once_it_answers(monkeypatch, frozen):
    simulation = Simulation(monkeypatch, 0.1, 0.1)
    simulation.rate(40)
    stream = simulation.streams[frozen]
    stream.seconds = 6.0
    waits = sorted(simulation.times(60))
    assert 2 < waits[-1] < 2.5 and waits[-2] < 0.2
    stream.seconds = 0.1
    simulation.rate(400)
    assert simulation.rate(100) > 19


def test_a_batch_that_is_only_slow_is_not_begun_again_and_again(monkeypatch):
    simulation = Simulation(monkeypatch, *[0.1] * 4)
    simulation.rate(40)
    for stream in simulation.streams:
        stream.seconds = 30.0
    assert max(simulation.times(40)) < 61
    assert simulation.rate(100) > 0.9 * 4 / 30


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
