import gc
import importlib
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import feedline
from feedline import fn, pipeline_def, types
from tests.harness.service import eventually
from tests.server.ops.decoders.jpeg.writer import FULL, write_jpeg
from tests.support import no_garbage_collection, outputs_of, recipe, run_on


def sourced(*args, batch_size=2, **options):
    return pipeline_def(lambda: fn.external_source(*args, **options), batch_size=batch_size)()


def values(pipeline, runs=1):
    return [pipeline.run()[0].as_array().tolist() for _ in range(runs)]


def until_the_end(pipeline):
    seen = []
    with pytest.raises(StopIteration):
        while True:
            seen += values(pipeline)
    return seen


def test_outputs_describe_themselves_and_stay_valid(device, data_root):
    pipeline = recipe(data_root / "train", name="Reader")
    if device == "cpu":
        pipeline = feedline.Pipeline.deserialize(
            pipeline.serialize().replace(b"mixed", b"cpu").replace(b'"gpu"', b'"cpu"')
        )
    images, labels = run_on(device, pipeline)
    first = images.as_array().copy()
    for _ in range(6):
        pipeline.run()
    assert (len(images), images.layout(), images.dtype, images.shape()[0]) == (8, "CHW", types.FLOAT16, (3, 64, 64))
    assert hasattr(images.as_tensor(), "__cuda_array_interface__") == (device != "cpu")
    assert isinstance(labels.as_tensor(), np.ndarray)
    np.testing.assert_array_equal(images.as_cpu().at(-1), first[-1])
    assert (pipeline.epoch_size("Reader"), pipeline.epoch_size()) == (53, {"Reader": 53})


def test_a_lone_parameter_with_a_default_gets_the_iteration_unless_it_binds_data():
    assert values(sourced(lambda step=0: np.array([step])), 3) == [[0], [1], [2]]
    assert values(sourced(lambda info=None: np.array(info.idx_in_epoch), batch=False), 2) == [[0, 1], [2, 3]]
    assert values(sourced(lambda data=(7, 8): np.array(data)), 2) == [[7, 8], [7, 8]]


def test_a_callback_is_called_in_order_on_one_thread():
    threads = set()

    def source(iteration):
        threads.add(threading.get_ident())
        return np.array([iteration, -iteration])

    assert values(sourced(source), 9) == [[i, -i] for i in range(9)]
    assert len(threads) == 1


def test_a_callback_for_samples_may_reuse_its_buffer_and_end_epochs():
    buffer = np.zeros(2, np.int64)

    def source(info):
        if info.idx_in_epoch >= 4:
            raise StopIteration
        buffer[:] = info.epoch_idx, info.idx_in_epoch
        return buffer

    pipeline = sourced(source, batch=False)
    for epoch in range(3):
        assert until_the_end(pipeline) == [[[epoch, 0], [epoch, 1]], [[epoch, 2], [epoch, 3]]]
        pipeline.reset()


def test_the_three_ways_to_cycle():
    batches = [[1, 2], [3]]
    assert values(sourced(batches, cycle="quiet"), 5) == batches * 2 + batches[:1]
    for cycle, again in (("raise", batches), ("no", [])):
        pipeline = sourced(lambda: (yield from batches), cycle=cycle)
        assert until_the_end(pipeline) == batches
        pipeline.reset()
        assert until_the_end(pipeline) == again


def test_several_outputs_and_other_frameworks_arrays():
    pipeline = sourced(lambda: (torch.ones(2, 3, 4), [b"ab", b"c"]), num_outputs=2, layout=["HW", ""])
    tensors, files = pipeline.run()
    assert (tensors.layout(), tensors.shape(), [file.tobytes() for file in files]) == (
        "HW",
        [(3, 4)] * 2,
        [b"ab", b"c"],
    )
    with pytest.raises(feedline.DataError, match="differ in shape"):
        files.as_array()


def test_fed_batches_are_copied_and_come_in_order():
    node, data = fn.external_source(name="x"), np.zeros(2)
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(node)
    for number in range(7):
        data[:] = number
        pipeline.feed_input(node if number % 2 else "x", data)
    assert values(pipeline, 7) == [[number] * 2 for number in range(7)]
    with pytest.raises(feedline.StateError, match="nothing was fed"):
        pipeline.run()
    assert pipeline.run(x=np.ones((1, 1)))[0].shape() == [(1,)]
    with pytest.raises(feedline.ArgumentError, match="unknown external source 'y'"):
        pipeline.feed_input("y", data)


def test_repeat_last():
    pipeline = sourced(name="x", repeat_last=True)
    for number in (1, 2):
        pipeline.feed_input("x", [number])
        assert values(pipeline, 3) == [[number]] * 3


def test_blocking_waits_for_another_thread():
    pipeline = sourced(name="x", blocking=True)
    pipeline.build()
    threading.Timer(0.1, pipeline.feed_input, ["x", [5]]).start()
    assert values(pipeline) == [[5]]


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ([1, 2, 3], {}, "got 3 samples, and the pipeline's batch_size is 2"),
        ([], {}, "no samples"),
        ([1, 2.5], {}, r"sample 1 is float64 .* expected int64"),
        ([np.zeros((2, 2))], {"layout": "HWC"}, r"with 3 axes \(HWC\)"),
        ([1], {"dtype": types.UINT8}, "expected uint8"),
        (["text"], {}, "arrays of numbers"),
        (5, {}, "batch=False"),
    ],
)
def test_bad_data_from_a_source(batch, options, message):
    with pytest.raises(feedline.DataError, match=rf"fn.external_source \(test_in_process.py:\d+\): .*{message}"):
        sourced(lambda: batch, **options).run()


def test_a_sources_own_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        sourced(lambda: 1 / 0).run()


def test_dropping_a_pipeline_waits_for_its_source(monkeypatch):
    monkeypatch.setattr("feedline._in_process._LAST_CALL_SECONDS", 60)
    entered, dropping, calls = threading.Event(), threading.Event(), []

    def source(step):
        if step == 1:
            entered.set()
            dropping.wait(60)
            time.sleep(0.1)  # a slow call, which the drop would overtake
        calls.append(step)
        return np.zeros((2, 1))

    pipeline = sourced(source)
    pipeline.run()
    assert entered.wait(60)
    dropping.set()
    del pipeline
    assert calls[:2] == [0, 1]


def test_a_dropped_pipeline_ends_its_threads(data_root):
    before = set(threading.enumerate())
    recipe(data_root / "train").run()
    eventually(lambda: gc.collect() is not None and set(threading.enumerate()) <= before)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ([], StopIteration),
        (lambda: 1 / 0, ZeroDivisionError),
        ([[np.zeros(9, np.uint8)]], feedline.DataError),
        ([[np.frombuffer(write_jpeg(64, 64, FULL)[:-500] + b"\xff\xd9", np.uint8)]], feedline.DataError),
    ],
    ids=["the end", "in the source", "in the host stage", "in a kernel"],
)
def test_a_pipeline_that_raised_is_freed_without_a_garbage_collection(device, source, error):
    place = "cpu" if device == "cpu" else "mixed"

    def failed():
        pipeline = feedline.Pipeline(1)
        pipeline.set_outputs(fn.decoders.image(fn.external_source(source), device=place))
        with pytest.raises(error):
            pipeline.run()
        return weakref.ref(pipeline)

    failed()  # compiling leaves cycles of its own
    with no_garbage_collection():
        dropped = failed()
        eventually(lambda: dropped() is None)  # the kernel's thread may still hold the error


def test_no_copy_reads_an_array_where_it_lies(device):
    def fed(no_copy):
        data = np.arange(6, dtype=np.int32).reshape(2, 3)
        data = data if device == "cpu" else importlib.import_module("cupy").asarray(data)
        x = fn.external_source(name="x", no_copy=no_copy, device="cpu" if device == "cpu" else "gpu")
        pipeline = feedline.Pipeline(2)
        pipeline.set_outputs(x, fn.cat(x, x))
        results = pipeline.run(x=data)
        assert [result.as_array().tolist() for result in results] == [
            [[0, 1, 2], [3, 4, 5]],
            [[0, 1, 2] * 2, [3, 4, 5] * 2],
        ]
        engine, given = pipeline._run._engine, {"data_0": pipeline._run._queues["data_0"]._last}
        read = engine._prepare(given, engine._cursor.take).values["data_0"]
        return read.addresses[0] == (data.ctypes.data if device == "cpu" else data.data.ptr)

    assert (fed(no_copy=True), fed(no_copy=False)) == (True, False)


def test_an_array_on_a_gpu_may_still_supply_an_argument(device):
    counts = np.int32([[2], [3]])
    counts = counts if device == "cpu" else importlib.import_module("cupy").asarray(counts)
    (ones,) = outputs_of(device, fn.ones(shape=fn.external_source(lambda: counts, no_copy=True)), 2)
    assert ones.shape() == [(2,), (3,)]


def test_large_results_share_memory_only_with_those_that_were_dropped():
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.full(fn.external_source(lambda step: [np.int32(step)]), shape=[1 << 19]))
    kept, addresses = {}, set()
    for step in range(60):
        sample = pipeline.run()[0].at(0)
        addresses.add(sample.ctypes.data)
        if step % 20 == 0:
            kept[step] = sample[::1000]
    assert all((view == step).all() for step, view in kept.items())
    assert len(addresses) < 20


ENDS_WHILE_PREFETCHING = """
import functools, itertools, threading, time, feedline
def source(wait, calls, began):
    if next(calls) == 1:
        began.set()
        wait()
        print("ended")
    return [0]
pipelines = []
for wait in (threading.Event().wait, lambda: time.sleep(0.1)):
    arguments = wait, itertools.count(), threading.Event()
    with feedline.Pipeline(1, 1, None) as pipeline:
        pipeline.set_outputs(feedline.fn.external_source(functools.partial(source, *arguments)))
    pipelines.append(pipeline)
    pipeline.run()
    arguments[2].wait()
"""


def test_a_program_waits_at_its_end_for_a_batch_under_way_but_not_for_ever():
    """A thread that is left in C++ aborts the process."""
    ended = subprocess.run([sys.executable, "-c", ENDS_WHILE_PREFETCHING], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "ended\n", "")
