"""The arenas that a batch's working memory comes from."""

import collections
import gc
import itertools
import weakref

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline_server.engine.memory.arenas import Arena, Arenas, Block, host_block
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
