"""FeedlineDataset in-process. tests/client/plugin/test_tf_service.py has it on a service."""

import collections
import functools
import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import feedline
from feedline import fn, pipeline_def, types
from tests.client.plugin.tf_pipelines import SAMPLES, assert_an_error_loses_nothing, drawn, ids, numbered, three_files
from tests.harness.service import eventually
from tests.support import recipe

pytestmark = pytest.mark.frameworks


@pytest.fixture
def make(tf):
    from feedline.plugin.tf import FeedlineDataset

    return FeedlineDataset


@pytest.fixture(scope="module")
def files(data_root):
    return sorted(map(str, (data_root / "train").glob("*/*.jpg")))


def run_ids(pipeline, steps):
    return ids(pipeline.run()[0].as_array() for _ in range(steps))


def test_without_a_seed_a_dataset_takes_a_fresh_one_and_can_resume_with_it(make, files):
    pipeline = numbered(files, seed=None)
    first, other = make(pipeline, epochs=1), make(numbered(files, seed=None), epochs=1)
    epochs = [ids(first), ids(first)]
    assert first.seed == pipeline.seed != other.seed and ids(other) != epochs[0]
    resumed = make(numbered(files, seed=None), epochs=1, seed=first.seed)
    resumed.set_epoch(1)
    assert ids(resumed) == epochs[1]
    assert make(numbered(files), seed=-1).seed not in (0, 3) and make(numbered(files), seed=0).seed == 0


def test_without_a_seed_ranks_share_one_epoch(make, files, monkeypatch):
    pipelines = [numbered(files, seed=None) for _ in range(2)]
    pipelines[1].run()
    shares = [make(pipeline, epochs=1, rank=rank, world_size=2) for rank, pipeline in enumerate(pipelines)]
    assert sorted(ids(shares[0]) + ids(shares[1])) == list(range(SAMPLES))
    assert shares[0].seed == shares[1].seed == pipelines[0].seed == 0
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids(make(numbered(files, seed=None), epochs=1)) == ids(make(numbered(files, seed=0), epochs=1))


def test_importing_feedline_leaves_tensorflow_out():
    script = "import sys, feedline, feedline.plugin; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_dalis_helpers(make):
    import feedline.plugin.tf as plugin

    assert issubclass(plugin.DALIDataset, make) and plugin.dataset_inputs_compatible_tensorflow()
    dataset = make(plugin.serialize_pipeline(drawn())).with_options(plugin.dataset_options())
    assert dataset.options().autotune.enabled is False and next(iter(dataset))[0].shape == (4, 3, 5)


@pytest.mark.parametrize("shapes", [None, (4, 2), (None, None), [4, None], ((4, 2),)])
def test_dalis_name_gives_a_tuple_for_a_single_dtype(tf, make, shapes):
    from feedline.plugin.tf import DALIDataset

    pipeline = pipeline_def(lambda: fn.constant(fdata=[1.0, 2.0]), batch_size=4)()
    dataset = DALIDataset(pipeline, tf.float32, shapes)
    (batch,), (spec,) = next(iter(dataset)), dataset.element_spec
    assert batch.numpy().tolist() == [[1, 2]] * 4 and spec.is_compatible_with(batch)
    assert type(next(iter(DALIDataset(pipeline, dtypes=types.FLOAT, shapes=shapes)))) is tuple
    assert list(next(iter(DALIDataset(pipeline, {"x": tf.float32})))) == ["x"]
    assert next(iter(make(pipeline, tf.float32, shapes))).shape == (4, 2)


def test_an_endless_dataset_gives_the_batches_of_run(tf, make, data_root):
    pipeline = recipe(data_root / "train", size=16)
    dataset = make(pipeline, (tf.float16, tf.int32), ((8, 3, 16, 16), (8,)), batch_size=8, num_threads=2, device_id=0)
    assert isinstance(dataset, tf.data.Dataset)
    assert dataset.cardinality() == tf.data.experimental.cardinality(dataset) == tf.data.INFINITE_CARDINALITY
    assert (dataset.steps_per_epoch, dataset.classes) == (7, ["astronaut", "chelsea", "coffee", "rocket"])
    held = list(dataset.take(16))  # all at once, so a batch that was overwritten would show
    assert len(held) == 16
    for images, labels in held:
        want = [output.as_array() for output in pipeline.run()]
        np.testing.assert_array_equal(images.numpy(), want[0], strict=True)
        np.testing.assert_array_equal(labels.numpy(), want[1][:, 0], strict=True)


@pytest.mark.parametrize("form", ["serialize", "to_dict", "text"])
def test_serialized_forms_with_another_batch_size_and_seed(make, files, form):
    pipeline = numbered(files)
    given = pipeline.serialize().decode() if form == "text" else getattr(pipeline, form)()
    assert ids(make(given, batch_size=5, seed=9).take(3)) == run_ids(numbered(files, batch_size=5, seed=9), 3)


def test_a_reader_with_pad_last_batch_pads_as_in_run(make, files):
    pipeline = numbered(files, pad_last_batch=True, num_shards=2, shard_id=1)
    assert ids(make(pipeline).take(9)) == run_ids(pipeline, 9)


def test_each_iterator_reads_new_epochs(make, files):
    dataset = make(numbered(files), epochs=1)
    iter(dataset)  # never read, so it does not count
    first, second = ids(dataset), ids(dataset)
    assert sorted(first) == sorted(second) == list(range(SAMPLES)) and first != second
    both = make(numbered(files), epochs=2)
    assert len(both) == 14 and ids(both) == first + second
    assert ids(both)[:SAMPLES] == ids(dataset) not in (first, second)
    dataset.set_epoch(0)
    assert ids(dataset.repeat(2)) == first + second


def test_an_endless_iterator_does_not_depend_on_how_far_the_last_one_read(make, files):
    short, long = make(numbered(files)), make(numbered(files))
    ids(short.take(1))
    before = ids(long.take(20))
    after = ids(long.take(7))[:SAMPLES]
    assert after == ids(short.take(7))[:SAMPLES] and sorted(after) == list(range(SAMPLES))
    assert after not in [before[start : start + SAMPLES] for start in range(0, 3 * SAMPLES, SAMPLES)]


def test_iterators_are_independent(make, files):
    dataset = make(numbered(files), epochs=1)
    one, other = zip(*zip(dataset, dataset, strict=True), strict=True)
    assert ids(one) + ids(other) == ids(make(numbered(files), epochs=2))


@pytest.mark.parametrize(
    ("last_batch", "first_extent", "sizes", "real"),
    [(None, None, [8] * 6 + [5], 53), ("pad", 8, [8] * 7, 53), ("drop", 8, [8] * 6, 48)],
)
def test_the_last_batch(tf, make, files, last_batch, first_extent, sizes, real):
    dataset = make(numbered(files), epochs=1, last_batch=last_batch, with_mask=True)
    assert dataset.element_spec == (tf.TensorSpec((first_extent, 1), tf.int32), tf.TensorSpec((first_extent,), tf.bool))
    batches = list(dataset)
    assert [len(batch) for batch, _ in batches] == sizes and len(dataset) == len(sizes)
    kept = ids(batch[mask] for batch, mask in batches)
    assert len(kept) == len(set(kept)) == real


def test_a_rank_left_without_samples_repeats_none(make, files):
    shard = functools.partial(make, numbered(files), epochs=1, batch_size=13, world_size=2)
    first, second = list(shard(rank=0)), list(shard(rank=1))
    assert [len(batch) for batch in first + second] == [13, 13, 1, 13, 13, 0]
    assert sorted(ids(first + second)) == list(range(SAMPLES))
    assert list(shard(rank=1, with_mask=True))[-1][1].numpy().tolist() == [False]


@pytest.mark.parametrize("batch_size", [13, 64])
def test_endless_ranks_take_each_sample_once_an_epoch(make, files, batch_size):
    for rank in range(2):
        shard = functools.partial(make, numbered(files), batch_size=batch_size, rank=rank, world_size=2)
        endless = list(shard().take(5))
        assert {len(batch) for batch in endless} == {batch_size}
        assert ids(endless) == ids(shard(epochs=13))[: 5 * batch_size]


def test_ranks_come_from_the_environment(make, files, monkeypatch):
    want = ids(make(numbered(files), epochs=1, rank=1, world_size=3))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert ids(make(numbered(files), epochs=1)) == want and len(want) == 18


def test_a_pipeline_without_a_reader_is_an_endless_stream(tf, make):
    dataset, pipeline = make(drawn()), drawn()
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY and dataset.steps_per_epoch is None
    assert dataset.element_spec == (tf.TensorSpec((4, 3, 5), tf.float32), tf.TensorSpec((4,), tf.int32))
    first = [noise.numpy().tobytes() for noise, _ in dataset.take(30)]
    assert first == [pipeline.run()[0].as_array().tobytes() for _ in range(30)]
    assert next(iter(dataset))[0].numpy().tobytes() not in first


def test_every_dtype(tf, make):
    members = [member for member in types.DALIDataType if member != types.NO_TYPE]
    pipeline = feedline.Pipeline(4, seed=0)
    noise = fn.random.uniform(range=[0.0, 100.0], shape=[6])
    pipeline.set_outputs(*(fn.cast(noise, dtype=member) for member in members))
    want = [output.as_array() for output in pipeline.run()]
    for declared in (None, [tf.as_dtype(array.dtype) for array in want], members):
        for tensor, array in zip(next(iter(make(pipeline, dtypes=declared))), want, strict=True):
            np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize(
    ("sample", "batch_size", "declared", "shape"),
    [
        ((3, 5), 4, (4, 3, 5), (4, 3, 5)),
        ((3, 5), 4, [None, None, 5], (4, 3, 5)),
        ((3, 5), 4, (None, None, None), (4, 3, 5)),
        ((1,), 4, (None,), (4,)),
        ((1, 3, 1, 5), 4, (4, None, 5), (4, 3, 5)),
        ((3, 5), 4, (4, 1, 3, 5, 1), (4, 1, 3, 5, 1)),
        ((3, 5), 1, (3, None), (3, 5)),
        ((1,), 1, (), ()),
    ],
)
def test_shapes_that_fit(tf, make, sample, batch_size, declared, shape):
    dataset = make(drawn(sample, batch_size=batch_size), shapes=[declared, None])
    assert dataset.element_spec[0].shape.as_list() == list(declared)
    want = drawn(sample, batch_size=batch_size).run()[0].as_array().reshape(shape)
    np.testing.assert_array_equal(next(iter(dataset))[0].numpy(), want, strict=True)


def test_structures(tf, make, files):
    def shapes(dataset):
        return tf.nest.map_structure(lambda tensor: "x".join(map(str, tensor.shape)), next(iter(dataset)))

    pair = collections.namedtuple("Pair", "x y")
    assert shapes(make(drawn(), shapes=(None, None))) == ("4x3x5", "4")
    assert shapes(make(drawn(), dtypes={"flip": tf.int32, "noise": tf.float32})) == {"flip": "4", "noise": "4x3x5"}
    assert shapes(make(drawn(), dtypes={"z": tf.float32, "a": tf.int32})) == {"z": "4x3x5", "a": "4"}
    nested = make(drawn(), ({"x": tf.float32}, (tf.int32,)), ({"x": tf.TensorShape([4, 3, None])}, (None,)))
    assert shapes(nested) == ({"x": "4x3x5"}, ("4",))
    assert shapes(make(drawn(), pair(tf.float32, tf.int32))).y == "4"
    assert shapes(make(numbered(files))) == "8x1"
    assert shapes(make(numbered(files), tf.int32, (None,))) == "8"
    assert shapes(make(numbered(files), (tf.int32,), ((8,),))) == ("8",)
    assert shapes(make(numbered(files), (tf.int32,), (None,))) == ("8x1",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtypes": ("float32", "int64")}, r"output 1 \('flip'\) is declared as int64, but the pipeline gives int32"),
        ({"shapes": ((4, 5, 3), None)}, r"output 0 \('noise'\) .* \(4, 5, 3\), but the pipeline gives \(4, 3, 5\)"),
        ({"shapes": ((None, 3, 5), (None, 2))}, r"output 1 \('flip'\) .* \(None, 2\), but the pipeline gives \(4,\)"),
        ({"shapes": ((3, 5), None)}, "starts with the batch's axis"),
        ({"shapes": ((4, -1, 5), None)}, r"the shape of output 0 \('noise'\) must list extents"),
        ({"shapes": (4, 3, 5)}, "output_shapes describes 1 outputs, but the dataset has 2"),
        ({"dtypes": ("float32", "whole")}, r"the dtype of output 1 \('flip'\) must be"),
        ({"dtypes": ("float32", "int32"), "shapes": {"a": None, "b": None}}, "must nest alike"),
        ({"dtypes": "float32", "output_dtypes": "float32"}, "two names for one argument"),
        ({"epochs": 2}, "without a reader is one endless epoch"),
        ({"epochs": 0}, "'epochs' must be an integer from 1"),
        ({"last_batch": "wrap"}, "'last_batch' must be one of 'fill'"),
        ({"gpu_prefetch_queue_depth": 0}, "'gpu_prefetch_queue_depth' must be"),
        ({"num_threads": 0}, "'num_threads' must be"),
        ({"input_context": 1}, "must be a tf.distribute.InputContext"),
        ({"service": 8400}, "must be a URL or a Client"),
        ({"version": "abc"}, "versions of a registered name"),
        ({"pipeline": "train"}, "only a service knows"),
        ({"pipeline": drawn}, "Call the function"),
    ],
)
def test_bad_arguments(make, arguments, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        make(**({"pipeline": drawn()} | arguments))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": 1, "shapes": (8,)}, r"\(8,\), but the pipeline gives \(5, 1\). That is an epoch's last batch"),
        ({"epochs": 1, "last_batch": "fill"}, "for an endless dataset"),
        ({"batch_size": 64, "last_batch": "drop"}, "too few for one full step"),
        ({"rank": 60, "world_size": 64}, "too few for 64 ranks"),
    ],
)
def test_epochs_that_cannot_work(make, files, arguments, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        make(numbered(files), **arguments)


def test_shapes_that_only_the_data_shows(tf, make, files):
    @pipeline_def(output_names=["images"])
    def decoded():
        return fn.decoders.image(fn.readers.file(files=files)[0])

    first = decoded(batch_size=1).run()[0].at(0)
    np.testing.assert_array_equal(next(iter(make(decoded(batch_size=1), shapes=(None, None, 3)))).numpy(), first)
    came = rf"output 0 \('images'\) .* \(1, 7, None, 3\), but the pipeline gives \(1, {len(first)}, \d+, 3\)"
    with pytest.raises(tf.errors.OpError, match=came):
        next(iter(make(decoded(batch_size=1), shapes=(1, 7, None, 3))))
    with pytest.raises(tf.errors.OpError, match=r"output 0 \('images'\) differ in shape.*resize or crop"):
        next(iter(make(decoded(batch_size=4))))


@pytest.mark.parametrize(
    ("arguments", "depth"),
    [
        ({}, (5, 6)),
        ({"prefetch_queue_depth": 3, "cpu_prefetch_queue_depth": 1}, (3, 3)),
        ({"exec_separated": True, "prefetch_queue_depth": 3, "cpu_prefetch_queue_depth": 1}, (1, 6)),
    ],
)
def test_queue_depths_set_how_far_a_source_is_read_ahead(make, arguments, depth):
    calls = []
    pipeline = feedline.Pipeline(1, prefetch_queue_depth={"cpu_size": 5, "gpu_size": 6})
    pipeline.set_outputs(fn.external_source(lambda step: calls.append(step) or np.int32([step])))
    iterator = iter(make(pipeline, **arguments))
    eventually(lambda: len(calls) >= 1 + sum(depth))
    assert len(calls) == 1 + sum(depth) and ids([next(iterator)]) == [0]


def external(source, **options):
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(fn.external_source(source, **options))
    return pipeline


def test_an_external_source_loses_no_batch_to_inference(tf, make):
    dataset = make(external(np.full((2, 3), step, np.int16) for step in range(4)), epochs=1)
    assert dataset.element_spec == tf.TensorSpec((None, None), tf.int16)
    assert dataset.cardinality() == tf.data.UNKNOWN_CARDINALITY
    assert [int(batch[0, 0]) for batch in dataset] == [0, 1, 2, 3]
    with pytest.raises(tf.errors.OpError, match="does not start again"):
        list(dataset)


def test_the_epochs_of_an_external_source(make):
    def source(info):
        if info.iteration == 2:
            raise StopIteration
        return np.int64([10 * info.epoch_idx + info.iteration])

    assert ids(make(external(source, batch_info=True)).take(5)) == [0, 1, 10, 11, 20]
    dataset = make(external(source, batch_info=True), epochs=2)
    assert ids(dataset) + ids(dataset) == [0, 1, 10, 11, 20, 21, 30, 31]


def test_an_external_source_that_goes_wrong(tf, make):
    with pytest.raises(tf.errors.OpError, match="is declared as int32, but the pipeline gives float32"):
        list(make(external([np.int32([1, 2]), np.float32([1, 2])]), epochs=1))
    with pytest.raises(tf.errors.OpError, match="ZeroDivisionError"):
        list(make(external(lambda step: np.int32([6 // (2 - step)]))))
    with pytest.raises(feedline.DataError, match="no batch at all"):
        make(external([]))
    with pytest.raises(feedline.ArgumentError, match="cannot call feed_input"):
        make(external(None, name="x"))
    with pytest.raises(feedline.ArgumentError, match="divide the data in the source"):
        make(external([np.int32([1])]), rank=0, world_size=2)


def test_an_error_loses_nothing(tf, make, tmp_path):
    dataset = make(three_files(tmp_path / "set")).map(lambda labels, _: labels)
    assert_an_error_loses_nothing(tf, dataset, tmp_path / "set/c.bin")


def test_inside_a_function(tf, make, files):
    want = ids(make(numbered(files), epochs=1))

    @tf.function
    def gather(dataset):
        result = tf.zeros([0], tf.int32)
        for batch in dataset:
            tf.autograph.experimental.set_loop_options(shape_invariants=[(result, tf.TensorShape([None]))])
            result = tf.concat([result, batch], 0)
        return result

    assert ids([gather(make(numbered(files), shapes=[None], epochs=1))]) == want
    made_inside = tf.function(lambda: gather(make(numbered(files), shapes=[None], epochs=1)))
    assert ids([made_inside()]) == want
    gc.collect()
    assert sorted(ids([made_inside()])) == sorted(want)
    iterator, step = iter(make(numbered(files))), tf.function(lambda source: next(source))
    assert ids([step(iterator), step(iterator)]) == want[:16]


def test_batches_go_to_the_device_in_scope(tf, make, files):
    want = ids(make(numbered(files), epochs=1))
    with tf.device("/cpu:1"):
        scoped = make(numbered(files), epochs=1)
    applied = make(numbered(files), epochs=1).apply(tf.data.experimental.prefetch_to_device("/cpu:1"))
    assert len(scoped) == 7
    for batches in (list(scoped), list(applied)):
        assert ids(batches) == want and all(batch.device.endswith("CPU:1") for batch in batches)


def test_a_device_that_does_not_exist(tf, make):
    with tf.device("/gpu:63"):
        with pytest.raises(feedline.DeviceError, match=r"GPU:63.*fail_on_device_mismatch=False"):
            make(drawn())
        dataset = make(drawn(), fail_on_device_mismatch=False)
    assert next(iter(dataset))[0].device.endswith("CPU:0")


def test_a_session_runs_a_dataset_that_was_made_for_a_missing_device(tf, make):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        with tf.device("/gpu:63"):
            dataset = make(drawn(), fail_on_device_mismatch=False)
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
        session.run(iterator.initializer)
        assert session.run(iterator.get_next())[0].shape == (4, 3, 5)


def test_a_one_shot_iterator(tf, make, files):
    want = ids(make(numbered(files), epochs=3))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        batch = tf.compat.v1.data.make_one_shot_iterator(make(numbered(files), epochs=1).repeat()).get_next()
        assert ids(session.run(batch) for _ in range(21)) == want


def test_a_strategy_splits_a_whole_dataset_among_its_replicas(tf, make, files):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    steps = strategy.experimental_distribute_dataset(make(numbered(files), epochs=1))
    parts = [part for step in steps for part in strategy.experimental_local_results(step)]
    assert len(parts) == 14 and ids(parts) == ids(make(numbered(files), epochs=1))


@pytest.mark.parametrize("division", ["none", "ranks", "reader"])
def test_auto_sharding_divides_the_data_once(tf, make, files, division):
    """This is the rewrite that a strategy with several workers applies on each."""
    from tensorflow.python.distribute.input_ops import auto_shard_dataset

    seen = []
    for worker in range(2):
        reader = {"shard_id": worker, "num_shards": 2} if division == "reader" else {}
        ranks = {"rank": worker, "world_size": 2} if division == "ranks" else {}
        dataset = make(numbered(files, **reader), epochs=1, **ranks).map(tf.identity)
        seen += ids(auto_shard_dataset(dataset, 2, worker))
    assert sorted(seen) == list(range(SAMPLES))


def test_threads_end_with_their_iterator(make, files):
    def running():
        return {thread for thread in threading.enumerate() if thread.name == "feedline-host"}

    dataset = make(numbered(files))
    before, iterator = running(), iter(dataset)
    next(iterator)
    one, other = running() - before
    del iterator
    eventually(lambda: not one.is_alive() and not other.is_alive())


def test_a_dataset_that_is_dropped_lets_go_of_its_pipeline(make):
    def source():
        return np.int32([1, 2])

    alive, dataset = weakref.ref(source), make(external(source))
    next(iter(dataset))
    del source, dataset
    eventually(lambda: gc.collect() >= 0 and alive() is None)
