"""Datasets as a pipeline's inputs, and DALIIterator."""

import numpy as np
import pytest

import feedline
from feedline import fn, pipeline_def
from tests.client.plugin.tf_pipelines import drawn, ids, numbered

pytestmark = pytest.mark.frameworks


@pytest.fixture
def plugin(tf):
    import feedline.plugin.tf

    yield feedline.plugin.tf
    # Later tests wait for the service to be idle.
    feedline.plugin.tf._operation._eager_streams.clear()


@pytest.fixture(params=["in-process", "service"])
def where(request):
    return {"service": request.getfixturevalue("service").url} if request.param == "service" else {}


@pipeline_def(batch_size=2, seed=5)
def padded(**source):
    rows = fn.pad(fn.external_source(**({"name": "rows"} | source)), axis_names="W")
    return rows, fn.external_source(name="scale") * 2, fn.random.uniform()


def growing(tf, shape=(None,)):
    spec = tf.TensorSpec(shape, tf.int32)
    return tf.data.Dataset.from_generator(lambda: (np.full(n, n, np.int32) for n in range(5)), output_signature=spec)


@pytest.mark.parametrize("shape", [(None,), None])
def test_samples_and_batches_are_fed_until_one_input_ends(tf, plugin, where, shape):
    Input = plugin.experimental.Input
    inputs = {
        "scale": Input(tf.data.Dataset.range(99).batch(2), batch=True),
        "rows": Input(growing(tf, shape), layout="W"),
    }
    dataset = plugin.experimental.DALIDatasetWithInputs(
        padded(), (tf.int32, tf.int64, tf.float32), input_datasets=inputs, **where
    )
    rows, scales, draws = zip(*dataset.as_numpy_iterator(), strict=True)
    assert [batch.tolist() for batch in rows] == [[[0], [1]], [[2, 2, 0], [3, 3, 3]]] and ids(scales) == [0, 2, 4, 6]
    pipeline, fed = padded(layout="W"), {"rows": np.int32([[1], [1]]), "scale": np.int64([1, 1])}
    np.testing.assert_array_equal(draws, [pipeline.run(**fed)[2].as_array() for _ in range(2)])
    again = list(dataset.as_numpy_iterator())
    assert ids(batch[1] for batch in again) == [0, 2, 4, 6] and not np.array_equal(again[0][2], draws[0])


@pipeline_def(batch_size=3)
def single(**source):
    return fn.external_source(**({"name": "x"} | source))


@pytest.mark.parametrize(("declared", "shape"), [(False, (3, 2)), (True, (2,)), (None, (2,))])
def test_the_external_source_may_say_whether_it_gets_batches(tf, plugin, declared, shape):
    inputs = {"x": plugin.experimental.Input(tf.data.Dataset.from_tensors([1, 2]).repeat(), batch=None)}
    assert next(iter(plugin.FeedlineDataset(single(batch=declared), tf.int32, input_datasets=inputs))).shape == shape


def test_an_input_may_have_been_copied_to_the_datasets_device(tf, plugin, where):
    inputs = {"x": tf.data.Dataset.range(7).apply(tf.data.experimental.copy_to_device("/cpu:1"))}
    with tf.device("/cpu:1"):
        dataset = plugin.FeedlineDataset(single(), tf.int64, input_datasets=inputs, **where)
    assert dataset.element_spec == tf.TensorSpec(None, tf.int64) and ids(dataset) == list(range(6))


def test_inputs_and_a_callback_in_a_graph(tf, plugin):
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(fn.external_source(name="x") + fn.external_source([np.int64([10, 20])] * 2))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        dataset = plugin.DALIDataset(pipeline, tf.int64, input_datasets={"x": tf.data.Dataset.range(99)})
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
        (batch,) = iterator.get_next()
        session.run(iterator.initializer)
        assert ids([session.run(batch), session.run(batch)]) == [10, 21, 12, 23]
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(batch)


def test_bad_inputs(tf, plugin):
    numbers, Input = tf.data.Dataset.range(9), plugin.experimental.Input
    for source, arguments, message in [
        ({}, {"input_datasets": [numbers]}, "must map external sources' names"),
        ({}, {"input_datasets": {1: numbers}}, "must map external sources' names"),
        ({}, {"input_datasets": {"x": [1]}}, "must be a tf.data.Dataset or an Input"),
        ({}, {"input_datasets": {"x": numbers.enumerate()}}, "one dense tensor"),
        ({}, {"input_datasets": {"x": tf.data.Dataset.from_tensors("text")}}, "decode_raw"),
        ({}, {"input_datasets": {"x": Input(numbers, batch="yes")}}, "batch"),
        ({}, {"input_datasets": {"x": numbers, "y": numbers}}, r"has 'y', but .* are \['x'\]"),
        ({}, {"input_datasets": {}}, "under its 'name' in input_datasets"),
        ({"name": None}, {"input_datasets": None}, "under its 'name' in input_datasets"),
        ({"source": [np.int64([1])]}, {}, r"no 'source' are \[\]"),
        ({"layout": "W"}, {"input_datasets": {"x": Input(numbers, layout="H")}}, "layout 'W', and its Input 'H'"),
        ({}, {"output_dtypes": None}, "Give output_dtypes"),
        ({}, {"epochs": 2}, "Leave out 'epochs'"),
        ({}, {"rank": 1, "world_size": 2}, "divide the data"),
    ]:
        with pytest.raises(feedline.ArgumentError, match=message):
            plugin.DALIDataset(
                single(**source), **({"input_datasets": {"x": numbers}, "output_dtypes": tf.int64} | arguments)
            )


def test_the_operation_gives_the_next_batch_each_time_it_runs(tf, plugin, data_root, where):
    files = sorted(map(str, (data_root / "train").glob("*/*.jpg")))
    want = ids(plugin.FeedlineDataset(numbered(files), batch_size=20).take(4))
    pipeline, arguments = numbered(files), {"shapes": [(20, 1)], "dtypes": [tf.int32], "device_id": 0, **where}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        (batch,) = plugin.DALIIterator()(pipeline=pipeline, **arguments)
        assert batch.shape == (20, 1) and ids(session.run(batch) for _ in range(4)) == want
    assert ids(plugin.DALIRawIterator()(pipeline.serialize(), **arguments) for _ in range(4)) == want
    traced = tf.function(lambda: plugin.DALIIterator()(pipeline, **arguments))
    assert ids(traced() for _ in range(4)) == want


def test_a_sparse_output_may_have_samples_of_several_shapes(tf, plugin):
    samples = [np.int32([[1, 0]]), np.int32([[3], [4]])]
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(fn.constant(fdata=[1.0]), fn.external_source(lambda: samples))
    ones, sparse = plugin.DALIIterator()(pipeline, sparse=[False, True], dtypes=[tf.float32, tf.int32], shapes=[()])
    assert ones.shape == (2, 1) and sparse.values.numpy().tolist() == [1, 0, 3, 4]
    assert tf.sparse.to_dense(sparse, -1).numpy().tolist() == [[[1, 0], [-1, -1]], [[3, -1], [4, -1]]]


def test_the_operation_checks_what_is_declared(tf, plugin):
    for arguments, message in [
        ({"dtypes": [tf.float32]}, "has 2 outputs"),
        ({"dtypes": [tf.float32, tf.int64]}, r"output 1 \('flip'\) is declared as int64"),
        ({"dtypes": tf.float32}, "must be a list"),
        ({"shapes": [(4, 5, 3)]}, r"the pipeline gives \(4, 3, 5\)"),
        ({"epochs": 1}, "epochs"),
    ]:
        with pytest.raises(feedline.ArgumentError, match=message):
            plugin.DALIIterator()(drawn(), **({"dtypes": [tf.float32, tf.int32]} | arguments))
