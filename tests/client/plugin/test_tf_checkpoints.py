"""tf.train.Checkpoint on a dataset's iterator, in-process and on a service."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest

import feedline
from feedline import fn
from tests.client.plugin.tf_pipelines import drawn, ids, numbered
from tests.support import ROOT

pytestmark = pytest.mark.frameworks


@pytest.fixture
def make(tf):
    from feedline.plugin.tf import FeedlineDataset

    return FeedlineDataset


@pytest.fixture(scope="module")
def files(data_root):
    return sorted(map(str, (data_root / "train").glob("*/*.jpg")))


@pytest.fixture
def save(tf, tmp_path):
    def save(iterator):
        """Returns what restores it into another iterator."""
        path = tf.train.Checkpoint(iterator=iterator).write(tmp_path / "checkpoint")
        return lambda other: tf.train.Checkpoint(iterator=other).read(path).assert_consumed() and other

    return save


def take(iterator, steps):
    return [np.ravel(next(iterator)).tolist() for _ in range(steps)]


CHAINS = {
    "endless": lambda make: make(),
    "a rank's full batches": lambda make: make(rank=1, world_size=2, batch_size=13),
    "prefetched": lambda make: make(epochs=5).map(lambda x: x + 1, num_parallel_calls=2).prefetch(9),
    "repeated": lambda make: make(epochs=1).repeat(),
    "cut and repeated": lambda make: make().take(3).repeat(),
}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("served", [False, True])
def test_an_iterator_goes_on_at_the_next_batch(make, files, save, request, chain, served):
    service = request.getfixturevalue("service").url if served else None
    fresh = functools.partial(CHAINS[chain], functools.partial(make, numbered(files), service=service))
    iterator = iter(fresh())
    take(iterator, 9)
    restore = save(iterator)
    want = take(iterator, 15)
    assert take(restore(iterator), 15) == want
    other = fresh()
    for _ in range(5):
        next(iter(other))
    assert take(restore(iter(other)), 15) == want


def test_an_iterator_that_was_saved_unread_starts_again(tf, make, files, save):
    tf.random.set_seed(1)
    dataset = make(numbered(files), epochs=1)
    iterator = iter(dataset)
    restore = save(iterator)
    first = ids(iterator)
    assert ids(restore(iterator)) == first != ids(dataset)
    tf.random.set_seed(None)


def test_a_fresh_seed_gives_way_to_the_checkpoints(make, save):
    dataset, other = (make(drawn(seed=None)) for _ in range(2))
    iterator = iter(dataset.map(lambda noise, _: noise).take(2).repeat())
    next(iterator)
    restored = save(iterator)(iter(other.map(lambda noise, _: noise).take(2).repeat()))
    assert take(restored, 4) == take(iterator, 4) and other.seed == dataset.seed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files: (numbered(files), {"seed": 4}), "seed=3, and this one has 4"),
        (lambda files: (numbered(files), {"rank": 1, "world_size": 2}), "rank=0, and this one has 1"),
        (lambda files: (numbered(files), {"last_batch": "pad"}), "last_batch='fill', and this one has 'pad'"),
        (lambda files: (numbered(files[::-1]), {}), "another graph, other files"),
        (lambda files: (numbered(files, random_shuffle=False), {}), "another graph, other files"),
    ],
)
def test_a_restore_that_would_give_other_batches_raises(tf, make, files, save, change, message):
    iterator = iter(make(numbered(files)))
    next(iterator)
    pipeline, options = change(files)
    with pytest.raises(tf.errors.OpError, match=message):
        save(iterator)(iter(make(pipeline, **options)))


@pytest.mark.parametrize("served", [False, True])
def test_a_restore_notices_a_new_file(tf, make, save, data_root, request, served):
    folder, client = data_root / f"tf-restore-{served}", request.getfixturevalue("client") if served else None
    folder.mkdir()
    (folder / "a.jpg").write_bytes(b"a")

    def pipeline():
        made = feedline.Pipeline(1, seed=0)
        made.set_outputs(fn.readers.file(file_root=folder)[0])
        return client.register("tf.restore", made)["name"] if client else made

    iterator = iter(make(pipeline(), service=client))
    next(iterator)
    restore, version = save(iterator), client and client.describe("tf.restore")["version"]
    (folder / "b.jpg").write_bytes(b"b")
    with pytest.raises(tf.errors.OpError, match=f"version='{version}'" if served else "other files"):
        restore(iter(make(pipeline(), service=client)))
    if served:
        assert take(restore(iter(make("tf.restore", service=client, version=version))), 2) == [[97], [97]]


def test_an_external_source_is_not_saved(tf, make, save):
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.external_source(lambda step: np.int32([step])))
    iterator = iter(make(pipeline))
    next(iterator)
    with pytest.raises(tf.errors.OpError, match="stateful"):
        save(iterator)
    options = tf.data.Options()
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    iterator = iter(make(pipeline).with_options(options))
    next(iterator)
    with pytest.raises(tf.errors.OpError, match="external source cannot be restored"):
        save(iterator)(iterator)


RESUMED = """
import sys
import tensorflow as tf
from feedline.plugin.tf import FeedlineDataset
from tests.client.plugin.tf_pipelines import ids, numbered

path, url, *files = sys.argv[1:]
iterators = [iter(FeedlineDataset(numbered(files, seed=None), service=at, epochs=1).repeat()) for at in (None, url)]
tf.train.Checkpoint(iterators=iterators).read(path).assert_consumed()
print([ids(next(iterator) for _ in range(9)) for iterator in iterators])
"""


def test_another_process_goes_on(tf, make, files, service, tmp_path):
    iterators = [iter(make(numbered(files, seed=None), service=at, epochs=1).repeat()) for at in (None, service.url)]
    for iterator in iterators:
        take(iterator, 10)
    path = tf.train.Checkpoint(iterators=iterators).write(tmp_path / "checkpoint")
    output = subprocess.check_output([sys.executable, "-c", RESUMED, path, service.url, *files], cwd=ROOT)
    assert json.loads(output) == [ids(take(iterator, 9)) for iterator in iterators]


def test_a_copy_to_a_device_is_not_saved(tf, make, save):
    with tf.device("/cpu:1"):
        dataset = make(drawn())
    next(iterator := iter(dataset))
    with pytest.raises(tf.errors.OpError):
        save(iterator)
