"""Arenas, and the slots that bursts wait for."""

import collections
import concurrent.futures
import gc
import itertools
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._core.settings import QueueDepth
from feedline_server.engine.memory.arenas import Arena, Arenas, Block, host_block
from feedline_server.worker.rpc.feed import SPARE_SLOTS, queue_depth
from feedline_server.worker.transport import slots
from feedline_server.worker.transport.base import Segment
from tests.emulation import emulated_gpu, memory
from tests.harness.service import eventually


def test_ragged_batches_neither_overlap_nor_outgrow_the_budget():
    blocks, made, random = weakref.WeakSet(), [], np.random.default_rng(0)

    def make(nbytes):
        blocks.add(block := host_block(nbytes))
        made.append(nbytes)
        return block

    arenas, in_flight, largest = Arenas(make), collections.deque(), 0
    for number in range(1000):
        arena, sizes = Arena(arenas), random.integers(0, 1000 + 10 * min(number, 500), 3).tolist()
        largest = max(largest, sum(sizes) + 3 * 256)
        in_flight.append([(arena.array(size)[::-1], (3 * number + i) % 251) for i, size in enumerate(sizes)])
        del arena
        for view, value in in_flight[-1]:
            view[:] = value
        assert sum(block.nbytes for block in blocks) <= 4 * 2 * largest
        if len(in_flight) == 4:
            assert all((view == value).all() for view, value in in_flight.popleft())
    assert sum(block.nbytes for block in blocks) <= 4 * 1.25 * largest
    assert len(made) < 100
    del arenas, in_flight, view
    assert not blocks


def test_a_gpus_memory_is_used_again_and_goes_with_its_pipeline(tmp_path, monkeypatch):
    for number in range(8):
        (tmp_path / f"{number}.jpg").write_bytes(bytes(1000 * number))

    made, garbage = [], memory._garbage
    monkeypatch.setattr(memory, "_garbage", lambda nbytes: made.append(garbage(nbytes)) or made[-1])
    with emulated_gpu():
        pipeline = feedline.Pipeline(8, prefetch_queue_depth=1)
        pipeline.set_outputs(fn.copy(fn.readers.file(file_root=tmp_path)[0].gpu()))
        for _ in range(100):
            pipeline.run()
        assert 0 < len(made) < 30
        del pipeline
        eventually(lambda: gc.collect() is not None and not (memory.on_device | memory.pinned).keys() & made)


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yield pool


def slots_for(burst):
    count = queue_depth(QueueDepth(1, 1), False, burst).gpu_size + SPARE_SLOTS
    transport = SimpleNamespace(allocate=lambda size: Segment(size, 0, b"", None))
    return count, slots.SlotPool(count, transport, burst)


@pytest.mark.parametrize("burst", [1, 2, 5])
def test_a_burst_starts_when_its_slots_are_free_and_the_loader_still_has_a_batch(monkeypatch, threads, burst):
    monkeypatch.setattr(slots, "_MOST_SECONDS_FOR_A_BURST", None)
    (count, pool), held = slots_for(burst), collections.deque()

    def produce(batches):
        for _ in range(batches):
            pool.deliver(slot := pool.acquire(1))
            held.append(slot.number)

    produce(count)
    try:
        for _ in range(3):
            next_burst = threads.submit(produce, burst)
            for released in range(burst):
                concurrent.futures.wait([next_burst], 0.02)
                assert len(held) == count - released > SPARE_SLOTS
                pool.release(held.popleft())
            next_burst.result(60)
    finally:
        pool.stop()


def test_a_loader_that_keeps_up_is_not_made_to_wait_for_a_burst(monkeypatch, threads):
    monkeypatch.setattr(slots, "_MOST_SECONDS_FOR_A_BURST", None)
    count, pool = slots_for(4)
    in_kernels = [pool.acquire(1) for _ in range(count)]
    for slot in in_kernels[: SPARE_SLOTS + 1]:
        pool.deliver(slot)
    pool.release(in_kernels[0].number)
    try:
        assert threads.submit(pool.acquire, 1).result(60) is in_kernels[0]
    finally:
        pool.stop()


def test_an_arena_that_dies_in_a_cycle_gives_back_a_block_that_is_not_freed():
    freed = []

    def make(nbytes):
        block = Block(4096, nbytes)
        weakref.finalize(block, freed.append, nbytes)  # as the GPU's blocks are
        return block

    source = Arenas(make)
    source.largest = 1024
    cycle = [Arena(source)]
    cycle.append(cycle)  # as a batch is in the traceback of its own error
    cycle[0].allocate(1024)
    del cycle
    gc.collect()
    assert len(source.idle) == 1 and not freed


@pytest.mark.parametrize("seed", range(5))
def test_a_first_batch_takes_few_allocations_and_at_most_twice_its_bytes(seed):
    made, random = [], np.random.default_rng(seed)
    arena = Arena(Arenas(lambda nbytes: made.append(nbytes) or Block(sum(made[:-1]), nbytes)))
    sizes, pieces = (256 * 2 ** random.integers(0, 13, 400)).tolist(), []
    for size in sizes:
        pieces.append((arena.allocate(size), size))
        assert sum(made) <= 2 * sum(size for _, size in pieces)
    assert len(made) <= 16
    assert all(start + size <= after for (start, size), (after, _) in itertools.pairwise(sorted(pieces)))
