import ctypes
import gc

import numpy as np
import psutil
import pytest

from feedline import Pipeline, fn
from feedline_server.native import generated
from feedline_server.native.primitives import pointer


def multiplier(factor):
    def loop(addresses, count):
        values = pointer(addresses[0], np.float32)
        for i in range(count):
            values[i] *= factor

    return loop


def run(loop):
    values = np.arange(3, dtype=np.float32)
    addresses = np.array([values.ctypes.data])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(loop.address)(addresses.ctypes.data, 3)
    return values.tolist()


def allocated_bytes():
    class Totals(ctypes.Structure):
        _fields_ = [("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]

    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc")
    gc.collect()
    mallinfo.restype = Totals
    return mallinfo().in_use


def test_loops_in_use_are_kept_however_many_there_are(monkeypatch):
    monkeypatch.setattr(generated, "KEPT_LOOPS", 1)
    monkeypatch.setattr(generated, "IDLE_SECONDS", 10_000)
    loops = generated.Loops(multiplier)
    assert [loops[factor] for factor in range(3)] == [loops[factor] for factor in range(3)]


def test_idle_loops_give_their_memory_back_but_not_under_a_caller(monkeypatch):
    monkeypatch.setattr(generated, "KEPT_LOOPS", 1)
    monkeypatch.setattr(generated, "IDLE_SECONDS", 0)
    loops, growth = generated.Loops(multiplier), []
    held = loops[-1]
    for factor in range(9):
        before = allocated_bytes()
        assert run(loops[factor]) == [0, factor, 2 * factor]
        growth.append(allocated_bytes() - before)
    assert np.median(growth) < 50_000  # Numba's own way takes over 200,000
    assert loops[-1] is not held and run(held) == [0, -1, -2]


@pytest.mark.slow
def test_a_worker_keeps_little_of_each_new_expression(own_service):
    worker, client, growth = own_service.add_worker("cpu", "--idle-seconds", 0), own_service.client, []
    process = psutil.Process(worker.process.pid)
    for number in range(32):
        value, before = fn.random.uniform(shape=[4]), process.memory_info().rss
        for bit in f"{number:05b}":
            value = value * 1.5 if bit == "1" else value + 1.5
        pipeline = Pipeline(4)
        pipeline.set_outputs(value)
        client.register("each", pipeline)
        with client.loader("each") as loader:
            next(iter(loader))
        growth.append(process.memory_info().rss - before)
    assert np.mean(growth[12:]) < 400_000  # the first ones also fill the allocator's arenas
