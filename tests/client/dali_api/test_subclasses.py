"""Subclasses of Pipeline, the scheduled run, and DALI's other methods."""

import importlib
import json
import weakref

import cloudpickle
import numpy as np
import pytest

import feedline
from feedline import Pipeline, fn, ops, pipeline_def, types
from feedline.plugin.pytorch import DALIGenericIterator, LastBatchPolicy


class Labels(Pipeline):
    def __init__(self, root, **reader):
        super().__init__(8, 1, 0)
        self.read = ops.readers.File(file_root=root, seed=self.seed, **reader)
        self.definitions = 0

    def define_graph(self):
        self.definitions += 1
        assert Pipeline.current() is self
        return self.read(name="Reader")[1]

    def iter_setup(self):
        pass


def counting(package, depth=2, **settings):
    """Feeds 0, 1 and 2 in each epoch."""

    class Counting(package.Pipeline):
        calls = place = 0

        def define_graph(self):
            self.numbers = package.ops.ExternalSource()()
            return self.numbers

        def iter_setup(self):
            self.calls += 1
            self.place = (self.place + 1) % 4
            if not self.place:
                raise StopIteration
            self.feed_input(self.numbers, np.full((1, 1), self.place - 1, np.int32))

    return Counting(1, 1, None, prefetch_queue_depth=depth, **settings)


def trace(pipeline, steps):
    """After each step: its value, the calls of iter_setup so far, and whether nothing is scheduled."""
    seen = []
    for step in steps.split():
        try:
            outputs = getattr(pipeline, step)()
            value = outputs and outputs[0].as_array().item()
        except StopIteration:
            value = "end"
        seen.append((value, pipeline.calls, pipeline.empty()))
    return seen


def test_the_graph_is_defined_once_by_whatever_needs_it_first(data_root):
    pipeline = Labels(data_root / "train", num_shards=2)
    assert "seed" not in json.loads(pipeline.serialize())["nodes"][0]["args"]  # a fresh one would differ among ranks
    assert (pipeline.epoch_size("Reader"), len(pipeline.run()[0]), pipeline.seed) == (53, 8, 0)
    assert pipeline.definitions == 1


def test_an_iterator_reads_a_subclass_in_this_process_and_from_a_service(data_root, service):
    def epoch(**options):
        pipeline, policy = Labels(data_root / "train"), LastBatchPolicy.PARTIAL
        with DALIGenericIterator(pipeline, ["y"], reader_name="Reader", last_batch_policy=policy, **options) as steps:
            return [label for (step,) in steps for label in step["y"].flatten().tolist()]

    assert len(here := epoch()) == 53
    assert epoch(service=service.url) == here


def test_iter_setup_runs_ahead_by_the_queues_depth_and_ends_an_epoch():
    epoch = [(0, 2, False), (1, 3, False), (2, 4, True), ("end", 4, True), ("end", 4, True)]
    assert trace(counting(feedline), "run run run run run reset run") == [*epoch, (None, 4, True), (0, 6, False)]


@pytest.mark.dali
@pytest.mark.parametrize(
    "settings", [{}, {"depth": 1}, {"depth": 5}, {"exec_pipelined": False, "exec_async": False}], ids=str
)
@pytest.mark.parametrize(
    "steps",
    [
        "run run reset run reset run run run run run reset run",
        "schedule_run outputs " * 5 + "reset schedule_run outputs",
    ],
)
def test_iter_setup_is_called_when_dali_calls_it(settings, steps):
    theirs = counting(importlib.import_module("nvidia.dali"), **settings)
    assert trace(counting(feedline, **settings), steps) == trace(theirs, steps)


@pytest.mark.parametrize("size", [-1, 3])
def test_an_iterator_goes_through_the_epochs_of_iter_setup(size):
    with DALIGenericIterator(counting(feedline), ["x"], size=size, auto_reset=True) as steps:
        assert [[step["x"].item() for (step,) in steps] for _ in range(3)] == [[0, 1, 2]] * 3


def test_a_service_refuses_what_iter_setup_would_feed(service):
    with pytest.raises(feedline.ArgumentError, match=r"iter_setup.*SampleInfo"):
        DALIGenericIterator(counting(feedline), ["x"], service=service.url)


def test_only_a_runners_pipeline_needs_no_batch_size(client):
    pipeline = pipeline_def(lambda: fn.external_source(name="x") + 1, batch_size=-1)()
    client.register("no-batch-size", pipeline)
    with client.runner("no-batch-size") as runner:
        assert runner(x=np.arange(3))[0].tolist() == [1, 2, 3]
    for refused in (pipeline.run, pipeline_def(fn.random.uniform, batch_size=-1)().serialize):
        with pytest.raises(feedline.ArgumentError, match="batch_size"):
            refused()


def test_a_method_of_a_built_pipeline_can_travel_as_a_function():
    class Doubling(Pipeline):
        def double(self, sample):
            return sample * 2

        def define_graph(self):
            return ops.PythonFunction(self.double)(fn.random.uniform())

    pipeline = Doubling(2)
    pipeline.run()
    method = cloudpickle.loads(cloudpickle.dumps(pipeline.double))
    assert method(3) == 6 and method.__self__.empty() and not pipeline.empty()
    assert method.__self__.seed != pipeline.seed  # with a fresh seed in it, each rank's code would differ


def test_a_call_of_del_frees_the_run_and_no_epoch_starts_again(data_root):
    pipeline = Labels(data_root / "train")
    iterator = DALIGenericIterator(pipeline, ["label"], reader_name="Reader")
    run = weakref.ref(pipeline._run)
    next(iterator)
    pipeline.__del__()
    assert run() is None
    with pytest.raises(feedline.StateError, match="was released"):
        next(iterator)


def test_a_synchronous_source_is_called_by_schedule_run():
    state = np.zeros(1, np.int32)
    pipeline = pipeline_def(lambda: fn.external_source(lambda: state), batch_size=1, prefetch_queue_depth=1)()
    pipeline.start_py_workers()
    for value in (1, 2):
        state[0] = value
        pipeline.schedule_run()
        state[0] = -1
        assert pipeline.share_outputs()[0].as_array().tolist() == [value]
        pipeline.release_outputs()
    with pytest.raises(StopIteration, match="call schedule_run"):
        pipeline.outputs()


def test_settings_in_dalis_order():
    pipeline = Pipeline(4, -1, -1, 5, False, 3, False, 0, True, py_start_method="spawn")
    assert (pipeline.max_batch_size, pipeline.num_threads, pipeline.device_id, pipeline.seed) == (4, None, None, 5)
    assert (pipeline.exec_pipelined, pipeline.prefetch_queue_depth, pipeline.exec_async) == (False, 3, False)
    assert (pipeline.set_affinity, pipeline.py_start_method) == (True, "spawn")


@pytest.mark.dali
def test_a_pipeline_has_all_of_dalis_public_names():
    theirs = importlib.import_module("nvidia.dali").Pipeline
    assert {name for name in dir(theirs) if name[0] != "_"} <= set(dir(Pipeline(1)))


def test_a_graph_from_a_function_goes_through_serialization_and_to_graphviz(tmp_path):
    first = Pipeline(2, seed=9, output_dtype=[types.FLOAT], output_ndim=0)
    stored = first.serialize(lambda: fn.random.uniform(name='a "b"'))
    assert (first.num_outputs, first.output_dtype(), first.output_ndim()) == (1, [types.FLOAT], [0])
    second = Pipeline(3)
    second.deserialize_and_build(stored)
    assert second.run()[0].as_array().tolist()[:2] == first.run()[0].as_array().tolist()
    second.save_graph_to_dot_file(tmp_path / "graph.dot")
    lines = (tmp_path / "graph.dot").read_text().splitlines()
    assert {r'  0 [label="a \"b\" (random.uniform)"];', "  0 -> 1;", "  1 -> output_0;"} <= set(lines)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda: Pipeline(1).run(), "no graph. Use @pipeline_def, call set_outputs, or override define_graph"),
        (lambda: Pipeline(1).serialize("train.pb"), "A path is filename="),
        (lambda: pipeline_def(lambda: 1, batch_size=1)().build(lambda: 2), "already has a graph"),
        (lambda: pipeline_def(lambda: 1, batch_size=1)(debug=True), "lacks DALI's debug mode"),
        (lambda: Pipeline(1, enable_memory_stats=True).executor_statistics(), "monitoring.md"),
        (Pipeline.pop_current, "no pipeline is current"),
    ],
)
def test_refusals(code, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        code()
