"""Pipelines and checks for FeedlineDataset, in-process and on a service."""

import numpy as np
import pytest

import feedline
from feedline import fn, pipeline_def

SAMPLES = 53


@pipeline_def(batch_size=8, seed=3, output_names=["ids"])
def numbered(files, **reader):
    """Each sample's index in the data set."""
    return fn.readers.file(files=files, **({"random_shuffle": True} | reader))[1]


@pipeline_def(batch_size=4, output_names=["noise", "flip"], seed=0)
def drawn(shape=(3, 5)):
    return fn.random.uniform(range=[0.0, 100.0], shape=list(shape)), fn.random.coin_flip()


def ids(batches):
    return [int(index) for batch in batches for index in np.ravel(batch)]


def assert_an_error_loses_nothing(tf, dataset, path):
    """`dataset` is endless, and unshuffled over three files. `path` is the last, and is cut short for a while."""
    data = path.read_bytes()
    path.write_bytes(data[:10])
    # Both of these read ahead, so errors would queue up before the repair.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    iterator = iter(dataset.with_options(options))
    assert ids([next(iterator)]) == [0, 1]
    for _ in range(2):
        with pytest.raises(tf.errors.OpError, match=rf"DataError: .*{path.name}"):
            next(iterator)
    path.write_bytes(data)
    assert ids([next(iterator), next(iterator)]) == [2, 0, 1, 2]


def three_files(folder):
    folder.mkdir()
    for name in "abc":
        (folder / f"{name}.bin").write_bytes(bytes(20))
    jpegs, labels = fn.readers.file(files=[str(folder / f"{name}.bin") for name in "abc"])
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(labels, jpegs)
    return pipeline
