"""A pipeline that is used as a function: set the input, call `run`."""

import threading
import time
from unittest import mock

import numpy as np
import pytest

from feedline import fn, pipeline_def

SETTINGS = [
    {"prefetch_queue_depth": 1},
    {"prefetch_queue_depth": {"cpu_size": 1, "gpu_size": 1}},
    {"exec_async": False, "exec_pipelined": False},
    {"exec_async": False, "exec_pipelined": False, "prefetch_queue_depth": 3},
    {"exec_pipelined": False},
]


def synchronous(graph, **settings):
    return pipeline_def(graph)(batch_size=1, **(settings or {"prefetch_queue_depth": 1}))


def answer(pipeline, **inputs):
    return pipeline.run(**inputs)[0].as_array().item()


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("copied", [False, True])
def test_a_source_is_called_by_the_run_that_returns_its_batch(settings, copied):
    threads = []

    def source():
        threads.append(threading.current_thread())
        return [np.array(request)]

    pipeline = synchronous(lambda: fn.external_source(source), **settings)
    pipeline = pipeline._with(num_threads=1) if copied else pipeline
    pipeline.build()
    for request in (10, 20, 30):
        assert answer(pipeline) == request
    assert threads == [threading.current_thread()] * 3


def test_so_is_a_python_function():
    declared = {"output_dtypes": "int64", "output_ndims": 0}
    pipeline = synchronous(lambda: fn.python_function(function=lambda: np.int64(request), **declared))
    for request in range(5):
        assert answer(pipeline) == request


def test_without_dalis_asynchronous_executor_a_function_is_called_for_one_row_at_a_time():
    state = []

    def stateful(row):
        state.append(row)
        time.sleep(0.002)  # lets any other call in
        return state[-1]

    def graph():
        rows = fn.external_source(lambda: np.arange(16))
        return fn.python_function(rows, function=stateful, output_dtypes="int64", output_ndims=0)

    pipeline = pipeline_def(graph)(batch_size=16, num_threads=4, exec_async=False, exec_pipelined=False)
    assert pipeline.run()[0].as_array().tolist() == state == list(range(16))


def test_feeding_another_input_does_not_call_the_source():
    pipeline = synchronous(lambda: fn.external_source(lambda: np.array([request])) + fn.external_source(name="x"))
    request = 0
    pipeline.feed_input("x", np.array([1]))
    request = 10
    assert answer(pipeline) == 11


def test_an_epoch_ends_and_starts_again():
    pipeline = synchronous(lambda: fn.external_source([np.array([1]), np.array([2])], cycle="raise"))
    for _ in range(2):
        assert [answer(pipeline), answer(pipeline)] == [1, 2]
        for _ in range(2):
            with pytest.raises(StopIteration):
                pipeline.run()
        pipeline.reset()


def test_a_failed_or_interrupted_run_leaves_no_answer_for_the_next():
    pipeline = synchronous(lambda: fn.external_source(lambda: np.array([60 // request])))
    request = 0
    with pytest.raises(ZeroDivisionError):
        pipeline.run()
    request = 1
    with (
        mock.patch.object(pipeline._run._engine, "take", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        pipeline.run()
    request = 2
    assert answer(pipeline) == 30
