"""FeedlineDataset on a running service."""

import concurrent.futures
import contextlib
import gc
import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

import feedline
from tests.client.plugin.iterator_pipelines import assert_padded_files, padded_files
from tests.client.plugin.tf_pipelines import SAMPLES, assert_an_error_loses_nothing, drawn, ids, numbered, three_files
from tests.harness.processes import command_of
from tests.harness.service import eventually
from tests.support import ROOT, recipe

pytestmark = pytest.mark.frameworks


@pytest.fixture
def make(tf, service):
    from feedline.plugin.tf import FeedlineDataset

    return lambda *arguments, **options: FeedlineDataset(*arguments, **({"service": service.url} | options))


@pytest.fixture(scope="module")
def files(data_root):
    return sorted(map(str, (data_root / "train").glob("*/*.jpg")))


@pytest.fixture(scope="module", autouse=True)
def _no_loader_is_left(service):
    yield
    gc.collect()  # Keras keeps its iterators in cycles
    service.wait_until_idle()


def as_bytes(batches):
    return [tuple(tensor.numpy().tobytes() for tensor in batch) for batch in batches]


def test_a_helper_can_be_asked_for(make):
    before = set(psutil.Process().children())
    elements = iter(make("train", workers=1, helper=True))
    next(elements)
    assert any(
        "feedline._transport.helper_main" in command_of(child) for child in set(psutil.Process().children()) - before
    )


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_name_gives_the_loaders_batches_and_none_is_overwritten(tf, make, two_epochs, transport):
    dataset = make("train", epochs=2, transport=transport)
    assert dataset.element_spec == (tf.TensorSpec((None, 3, 96, 96), tf.float16), tf.TensorSpec((None, 1), tf.int32))
    assert len(dataset) == 14
    held = list(dataset)
    assert as_bytes(held) == [batch[1:] for epoch in two_epochs for batch in epoch]


@pytest.mark.parametrize(
    "options",
    [{}, {"rank": 1, "world_size": 2, "batch_size": 13, "seed": 1}, {"last_batch": "pad", "with_mask": True}],
)
def test_the_service_and_this_process_agree(make, data_root, options):
    pipeline = recipe(data_root / "train", size=96)
    remote, local = make(pipeline, **options), make(pipeline, service=None, **options)
    assert remote.element_spec == local.element_spec and remote.classes == local.classes
    for steps in (16, 2):
        assert as_bytes(list(remote.take(steps))) == as_bytes(local.take(steps))


@pytest.mark.parametrize("where", [{}, {"service": None}], ids=["service", "in-process"])
@pytest.mark.parametrize(
    ("ranks", "want"), [({}, [0, 1, 2, 3, 4, 0, 1, 2, 3]), ({"rank": 1, "world_size": 2}, [3, 4, 3, 4, 3, 4, 3, 4, 3])]
)
def test_a_filled_batch_is_padded_as_one(make, data_root, where, ranks, want):
    batches = list(make(padded_files(data_root), **where, **ranks).take(3).as_numpy_iterator())
    assert [int(number) for _, numbers in batches for number in numbers.ravel()] == want
    for batch in batches:
        assert_padded_files(data_root, *batch)


def test_a_pipeline_without_a_reader(tf, make):
    dataset = make(drawn().serialize())
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert as_bytes(dataset.take(20)) == as_bytes(make(drawn(), service=None).take(20))


def test_ranks_that_register_at_once_share_a_version(make, client, files):
    def names():
        return {pipeline["name"] for pipeline in client.pipelines()}

    def shard(rank):
        graph = numbered(files, seed=41).to_dict()
        graph["nodes"][0]["source"] = f"copy_{rank}.py:1"
        return make(graph, epochs=1, rank=rank, world_size=3, exec_separated=True, cpu_prefetch_queue_depth=5)

    before = names()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        shards = list(pool.map(shard, range(3)))
    (name,) = names() - before
    assert len(client._control.json("GET", f"/v1/pipelines/{name}/versions")) == 1
    assert client.describe(name)["graph"]["prefetch_queue_depth"] == {"cpu_size": 5, "gpu_size": 2}
    assert sorted(index for dataset in shards for index in ids(dataset)) == list(range(SAMPLES))


def test_a_dataset_stays_on_its_version(make, client, files):
    old = client.register("tf.versions", numbered(files[:5]))["version"]
    dataset = make("tf.versions", service=client, epochs=1)
    client.register("tf.versions", numbered(files[:7]))
    assert len(ids(dataset)) == len(ids(make("tf.versions", version=old, epochs=1))) == 5
    assert len(ids(make("tf.versions", epochs=1))) == 7


def test_refresh_finds_new_files(make, data_root):
    folder = data_root / "tf-refresh"
    folder.mkdir()
    (folder / "a.jpg").write_bytes(b"a")
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(feedline.fn.readers.file(file_root=folder)[1])
    assert len(make(pipeline, epochs=1)) == 1
    (folder / "b.jpg").write_bytes(b"b")
    assert [len(make(pipeline, epochs=1, refresh=refresh)) for refresh in (False, None)] == [1, 2]


def test_errors_when_the_dataset_is_made_keep_their_types(tf, make):
    with pytest.raises(feedline.NotFoundError, match="Did you mean 'train'"):
        make("trian")
    with pytest.raises(feedline.DataError, match="absent"):
        make(recipe("absent"))
    with pytest.raises(feedline.TransportError, match="cuda"):
        make("train", transport="cuda")
    with pytest.raises(feedline.ArgumentError, match=r"output 0 \('images'\) is declared as float32.* gives float16"):
        make("train", (tf.float32, tf.int32))
    with pytest.raises(feedline.ArgumentError, match="would divide it again"):
        make(recipe(num_shards=2), input_context=tf.distribute.InputContext(2, 1, 2))


def test_a_workers_error_arrives_and_loses_nothing(tf, make, data_root):
    dataset = make(three_files(data_root / "tf-error")).map(lambda labels, _: labels)
    assert_an_error_loses_nothing(tf, dataset, data_root / "tf-error/c.bin")


def test_a_loader_closes_with_its_iterator(make, service):
    gc.collect()  # earlier tests' tracebacks hold iterators
    service.wait_until_idle()
    dataset = make("train")
    iterator = iter(dataset.prefetch(2))
    next(iterator)
    eventually(lambda: sum(worker["loaders"] for worker in service.client.workers()) == 1)
    del iterator
    service.wait_until_idle()


def test_each_input_pipeline_of_a_strategy_has_its_shard(tf, make, files):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    per_replica = tf.distribute.InputOptions(
        experimental_place_dataset_on_device=True,
        experimental_fetch_to_device=False,
        experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA,
    )
    steps = strategy.distribute_datasets_from_function(
        lambda context: make(numbered(files), epochs=1, batch_size=4, input_context=context), per_replica
    )
    parts = [part for step in steps for part in strategy.experimental_local_results(step)]
    assert ids(parts) == ids(make(numbered(files), epochs=1))
    assert [part.device[-5:] for part in parts] == ["CPU:0", "CPU:1"] * 7


@pytest.mark.parametrize("kind", ["one epoch", "endless", "mirrored"])
def test_keras_sees_every_sample_in_a_new_order_each_epoch(tf, make, files, kind):
    seen, keras = [], tf.keras

    class Spy(keras.layers.Layer):
        def call(self, x):
            tf.numpy_function(lambda values: seen.extend(ids([values])), [x], [])
            return tf.cast(x, tf.float32)

    def labelled(**options):
        return make(numbered(files), **options).map(lambda x: (x, x))

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if kind == "mirrored" else None
    with (strategy or tf.distribute.get_strategy()).scope():
        model = keras.Sequential([keras.Input((1,), dtype="int32"), Spy(), keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=False)
    if kind == "endless":
        model.fit(labelled(), epochs=3, steps_per_epoch=7, shuffle=False, verbose=0)
    else:
        model.fit(labelled(epochs=1), epochs=3, shuffle=False, verbose=0)
    assert len(seen) == (3 * 7 * 8 if kind == "endless" else 3 * SAMPLES)
    epochs = [tuple(seen[start : start + SAMPLES]) for start in range(0, 3 * SAMPLES, SAMPLES)]
    assert len(set(epochs)) == 3 and all(sorted(epoch) == list(range(SAMPLES)) for epoch in epochs)
    if not strategy:
        assert seen[: 3 * SAMPLES] == ids(make(numbered(files), epochs=3))


def test_keras_takes_the_mask_as_sample_weights(tf, make):
    model = tf.keras.Sequential([tf.keras.Input((3, 96, 96)), tf.keras.layers.Flatten(), tf.keras.layers.Dense(1)])
    model.compile(loss="mse", weighted_metrics=["mae"])
    whole = model.evaluate(make("train", epochs=1), return_dict=True, verbose=0)
    padded = model.evaluate(make("train", epochs=1, last_batch="pad", with_mask=True), return_dict=True, verbose=0)
    np.testing.assert_allclose(padded["mae"], whole["mae"], rtol=1e-5)


WORKER = """
import json, sys
import tensorflow as tf
from feedline import Pipeline, fn
from feedline.plugin.tf import FeedlineDataset

strategy = tf.distribute.MultiWorkerMirroredStrategy()
unseeded = Pipeline(8)
unseeded.set_outputs(fn.readers.file(files=sys.argv[2:], random_shuffle=True)[1])
make = lambda **options: FeedlineDataset("tf.workers", service=sys.argv[1], epochs=1, **options)
ways = [
    strategy.distribute_datasets_from_function(lambda context: make(input_context=context)),
    strategy.experimental_distribute_dataset(make()),
    strategy.experimental_distribute_dataset(FeedlineDataset(unseeded, epochs=1)),
    strategy.experimental_distribute_dataset(make(rank=strategy.cluster_resolver.task_id, world_size=2)),
]
shares = [tf.concat([strategy.experimental_local_results(step)[0] for step in way], 0) for way in ways]
print(json.dumps([share.numpy().ravel().tolist() for share in shares]))
"""


def test_two_training_processes_share_an_epoch(service, files):
    service.client.register("tf.workers", numbered(files))
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (one, other)]}
    with contextlib.ExitStack() as stack:
        trainers = []
        for index in range(2):
            config = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}
            command = [sys.executable, "-c", WORKER, service.url, *files]
            trainer = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | config))
            stack.callback(trainer.kill)
            trainers.append(trainer)
        first, second = (json.loads(trainer.communicate()[0]) for trainer in trainers)
    assert [len(share) for share in first + second] == [27] * 4 + [26] * 4
    for one, other in zip(first, second, strict=True):
        assert sorted(one + other) == list(range(SAMPLES))


BUSY_AT_EXIT = """
import sys
from feedline.plugin.tf import FeedlineDataset
from tests.support import recipe

datasets = [FeedlineDataset(recipe(sys.argv[2]), service=service) for service in (sys.argv[1], None, None, None)]
iterators = [iter(dataset.prefetch(10_000)) for dataset in datasets]
print([len(next(iterator)[0]) for iterator in iterators])
"""


def test_the_interpreter_exits_while_iterators_prefetch(service, data_root):
    command = [sys.executable, "-c", BUSY_AT_EXIT, service.url, data_root / "train"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (result.returncode, result.stdout) == (0, "[8, 8, 8, 8]\n") and "Traceback" not in result.stderr, (
        result.stderr
    )


def test_the_example_learns(service):
    script = ROOT / "examples/train_tensorflow.py"
    output = subprocess.check_output([sys.executable, script, "train", "--control", service.url], text=True)
    losses = [float(loss) for loss in re.findall(r"loss: (\S+)", output)]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2
