"""The operators on tensors, through a worker in its own process."""

import itertools

import numpy as np
import pytest

import feedline
from feedline import fn, math, pipeline_def, types
from tests.harness.service import Service
from tests.support import assert_same

SOBEL = np.float32([[1, 0, -1], [2, 0, -2], [1, 0, -1]])


@pipeline_def(batch_size=8, seed=3, output_names=["features", "targets", "sizes", "totals"])
def features(file_root="train"):
    jpegs, labels = fn.readers.file(file_root=file_root, random_shuffle=True)
    images = fn.decoders.image(jpegs)
    top = fn.cast(fn.random.uniform(range=[0, 20]), dtype=types.INT32)
    window = fn.slice(images, start=fn.stack(top, top * 2), shape=[48, 40], axis_names="HW")
    across, down = (fn.filter(window, weights, dtype=types.FLOAT) for weights in (SOBEL, SOBEL.T))
    edges = fn.reductions.max(math.sqrt(across**2 + down**2), axis_names="C", keep_dims=True)
    joined = fn.cat(fn.normalize(window, axis_names="HW"), edges / 1020, axis_name="C")
    targets = fn.one_hot(labels, num_classes=4, on_value=0.9, off_value=0.025)
    return fn.transpose(joined, perm=[2, 0, 1]), targets, images.shape()[:2], fn.reductions.sum(images)


@pipeline_def(batch_size=4, seed=0)
def synthetic():
    return types.Constant(0.5, shape=[3, 32, 32], dtype=types.FLOAT16), 7


@pytest.fixture(
    params=["cpu", pytest.param("emulated", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def any_client(request, data_root):
    if request.param == "cpu":
        yield request.getfixturevalue("client")
        return
    with Service(data_root) as running:
        running.add_worker(request.param)
        yield running.client


def test_a_worker_gives_what_this_process_does(any_client, data_root):
    outputs = any_client.register("features", features())["outputs"]
    assert [(one["dtype"], one["layout"], one["shape"]) for one in outputs] == [
        ("float32", "CHW", [4, 48, 40]),
        ("float32", "", [4]),
        ("int64", "", [2]),
        ("uint64", "", []),
    ]
    for transport in ("shm", "grpc"):
        local = features(data_root / "train")
        with any_client.loader("features", transport=transport, last_batch="drop") as loader:
            batches = list(loader)
        assert len(batches) == 6
        for batch in batches:
            assert_same(list(batch), [output.as_array() for output in local.run()], rtol=1e-6)


def test_constants_alone_are_an_endless_stream(any_client):
    assert any_client.register("synthetic", synthetic())["samples"] is None
    with any_client.loader("synthetic", batch_size=5) as loader:
        for images, labels in itertools.islice(loader, 100):
            assert_same([images, labels], [np.full((5, 3, 32, 32), 0.5, np.float16), np.full(5, 7, np.int32)])
            images[:] = 0
        assert loader.state_dict()["offset"] == 500


def test_a_fault_of_the_graph_is_refused_at_registration(client):
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(fn.decoders.image(fn.readers.file(file_root="train")[0]) - [1, 2, 3, 4])
    with pytest.raises(feedline.ArgumentError, match=r"math.sub \(test_operators.py:\d+\): the shapes \[\?, \?, 3\]"):
        client.register("misfit", pipeline)
    pipeline.set_outputs(types.Constant(0, shape=[1 << 20, 1 << 20]))
    with pytest.raises(feedline.LimitError, match="one sample would take 4,096 GiB"):
        client.register("misfit", pipeline)


def test_a_fault_of_a_sample_names_its_file_and_spares_the_worker(client):
    pipeline = feedline.Pipeline(53)
    pipeline.set_outputs(fn.decoders.image(fn.readers.file(file_root="train")[0])[150, 0])
    client.register("row", pipeline)
    named = r"subscript \(test_operators.py:\d+\), sample \d+ \(\w+/\d+\.jpg\): the index 150 is outside axis 0"
    with client.loader("row") as loader, pytest.raises(feedline.DataError, match=named):
        next(iter(loader))
    with client.loader("train") as loader:
        assert len(list(loader)) == 7
