"""In-process, outputs of the host stage reach the caller without a copy, and memory is used again."""

import tracemalloc
import weakref

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._arrays import recycling
from feedline_server.engine.core import Engine
from feedline_server.engine.memory.handover import Handover, OutputMemory
from feedline_server.graph.ragged import Ragged

FILES, BYTES = 7, 600_000


def built(*outputs):
    pipeline = feedline.Pipeline(2, 2, seed=0)
    pipeline.set_outputs(*outputs)
    return pipeline


@pytest.fixture
def read(tmp_path):
    """Each file is filled with its label."""
    for label in range(FILES):
        (tmp_path / str(label)).write_bytes(bytes([label]) * BYTES)
    return fn.readers.file(files=[str(tmp_path / str(label)) for label in range(FILES)], labels=list(range(FILES)))


def test_what_was_read_needs_no_kernel_stage_and_stays_as_it_was(read, monkeypatch):
    monkeypatch.delattr(Engine, "start")
    pipeline, kept, addresses = built(*read), [], set()
    for step in range(60):
        contents, labels = (output.as_array() for output in pipeline.run())
        addresses.add(contents.ctypes.data)
        if step % 10 == 0:
            kept.append((step, contents[:, ::1000], labels))
        else:
            contents[:], labels[:] = 255, 255
    for step, contents, labels in kept:
        assert labels.ravel().tolist() == [2 * step % FILES, (2 * step + 1) % FILES] and (contents == labels).all()
    assert len(addresses) < 20 and not any(address % 64 for address in addresses)


def test_no_two_outputs_share_memory(read):
    contents, labels = read
    nodes = contents, labels, fn.reshape(contents, shape=[2, -1]), contents, labels, fn.cat(contents, contents)
    outputs = [output.as_array() for output in built(*nodes).run()]
    for place, output in enumerate(outputs):
        assert (output[0] == 0).all() and (output[1] == 1).all()
        assert not any(np.may_share_memory(output, other) for other in outputs[:place])


@pytest.mark.parametrize("size", [4, BYTES])
def test_an_output_is_never_the_array_that_was_fed(size):
    fed = np.ones((2, size), np.uint8)
    output = built(fn.external_source(lambda: fed, no_copy=True)).run()[0].as_array()
    assert (output == 1).all() and not np.may_share_memory(output, fed)


def test_labels_that_are_kept_do_not_keep_their_batches(read):
    pipeline = built(fn.cat(read[0], read[0]), read[1])
    pipeline.run()
    tracemalloc.start()
    try:
        labels = [pipeline.run()[1] for _ in range(50)]
        assert tracemalloc.get_traced_memory()[0] < len(labels) * BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("start", "end", "is_given"), [(64, None, True), (1, None, False), (0, BYTES // 3, False)])
def test_only_the_aligned_greater_part_of_a_piece_is_handed_over(start, end, is_given):
    handover = Handover(OutputMemory(1))
    value = Ragged.from_dense(handover.allocator("data")(BYTES)[None, start:end])
    assert list(handover.outputs([value])) == [0] * is_given


def test_no_block_is_freed_when_all_that_a_loop_can_hold_are_dropped_at_once(monkeypatch):
    blocks, make = [], recycling.aligned_bytes

    def noted(nbytes):
        blocks.append(weakref.ref(block := make(nbytes)))
        return block

    monkeypatch.setattr(recycling, "aligned_bytes", noted)
    pipeline = feedline.Pipeline(1, prefetch_queue_depth=1)
    pipeline.set_outputs(fn.full(fn.external_source(lambda: [np.int32(1)]), shape=[1 << 19]))
    held = [pipeline.run() for _ in range(3)]
    held.clear()
    assert [block() is not None for block in blocks] == [True] * 3
