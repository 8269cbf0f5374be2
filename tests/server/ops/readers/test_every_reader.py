"""What must hold for every reader on every kind of storage.

Each data set has 12 pictures whose pixels are their index, in one or two files where it is packed. Number 7 is damaged.
"""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import collections
import copy
import json

import pytest

import feedline
from tests.harness.service import Service
from tests.harness.stores import moto, no_cloud, s3, store  # noqa: F401
from tests.support import DATA, run_on

FOLDER = DATA / "stored" / "readers-1"
PIPELINES = json.loads((FOLDER / "pipelines.json").read_text())
LABELS = [0] * 8 + [1] * 3 + [2]
GOOD = [index for index in range(12) if index != 7]
# The damaged sample's name, and how messages give its place.
DAMAGED = {
    "list": ("images/07.png", "images/07.png"),
    "csv": ("images/07.png", "images/07.png"),
    "parquet": ("07.png", "07.png in 1.parquet, row 1"),
    "tar": ("07", "07 in 1.tar"),
    "tfrecord": ("record 1", "record 1 in 1.tfrecord"),
    "numpy": ("07.npy", "07.npy"),
    "coco": ("images/07.png", "images/07.png"),
}


def rows(*loaders):
    """Of the real samples: the index, one pixel, and the first value of the next output."""
    return [
        (int(batch.indices[row]), int(batch[0][row][1, 1, 0]), *(output[row].flat[0] for output in batch[1:2]))
        for step in zip(*loaders, strict=True)
        for batch in step
        for row in batch.mask.nonzero()[0]
    ]


def try_reader(client, kind):
    name, place = DAMAGED[kind]
    assert client.register(kind, PIPELINES[kind])["samples"] == 12
    options = {"on_error": "skip", "ragged": True}
    with client.loader(kind, **options) as loader:
        first, second = rows(loader), rows(loader)
        assert [(sample.index, sample.name) for sample in loader.bad_samples] == [(7, name)]
        assert loader.sample_names([7]) == [name]
        loader.set_epoch(1)
        before, state = rows([next(iter(loader))]), loader.state_dict()
    order = [index for index, *_ in first]
    assert sorted(order) == GOOD and sorted(first) == sorted(second) and first != second
    assert {index // 6 for index in order[:5]} == {0, 1}, "the shuffle stays within a shard"
    assert all(index == pixel for index, pixel, *_ in first)
    assert kind in ("numpy", "coco") or all(label == LABELS[index] for index, _, label in first)

    ranks = [client.loader(kind, rank=rank, world_size=3, batch_size=1, **options) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(state)
    assert before + rows(*ranks) == second

    with client.loader(kind, ragged=True) as loader, pytest.raises(feedline.DataError) as error:
        list(loader)
    assert f", sample 7 ({place}): " in str(error.value) and str(error.value).startswith("fn.")
    assert [sample.reason for sample in client.check(kind)] == [str(error.value)]


def try_weights(client):
    client.register("weighted", PIPELINES["weighted"])
    with client.loader("weighted") as loader:
        assert collections.Counter(index for index, *_ in rows(loader)) == {1: 3, 4: 3, 10: 6}
        assert loader.class_names([2, 0], "kind") == loader.class_names([2, 0]) == ["cat", "ant"]
    for kind in DAMAGED:
        graph = copy.deepcopy(PIPELINES[kind])
        graph["nodes"][0]["args"]["class_weights"] = [0, 1, 3]
        if kind in ("numpy", "coco"):
            with pytest.raises(feedline.DataError, match="no class labels"):
                client.register("weighted", graph)
            continue
        client.register("weighted", graph)
        with client.loader("weighted", ragged=True) as loader:
            assert collections.Counter(index for index, *_ in rows(loader)) == {8: 2, 9: 2, 10: 2, 11: 6}


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["local", "cached", "s3", "http", "gs"])
def test_epochs_resuming_names_bad_samples_and_weights(request, storage):
    root = FOLDER / "data"
    if storage == "s3":
        root = request.getfixturevalue("s3").upload(root)
    elif storage in ("http", "gs"):
        root = request.getfixturevalue("store").upload(root, scheme=storage)
    with Service(root) as service:
        service.add_worker("cpu", *["--file-cache", "1MiB"] * (storage == "cached"))
        for kind in DAMAGED:
            try_reader(service.client, kind)
        try_weights(service.client)


@pytest.mark.slow
def test_a_store_that_fails_is_retried_or_reported_and_never_skipped(store):
    with Service(store.upload(FOLDER / "data", scheme="s3")) as service:
        service.add_worker()
        service.client.register("list", PIPELINES["list"])
        store.fail("images/03.png", 503, "reset", "cut_short")
        with service.client.loader("list", on_error="skip") as loader:
            assert sorted(index for index, *_ in rows(loader)) == GOOD and next(store.faults["images/03.png"], 0) == 0
        store.fail("images/03.png", 403, forever=True)
        with service.client.loader("list", on_error="skip", batch_size=12) as loader:
            batches = iter(loader)
            for attempt in (lambda: next(batches), lambda: list(service.client.check("list"))):
                with pytest.raises(feedline.DataError, match=r"images/03.png.*access was refused"):
                    attempt()
            store.fail("images/03.png")
            assert sorted(index for index, *_ in rows(batches)) == GOOD and loader.stats()["skipped"] == 1


@pytest.mark.many_kernels
@pytest.mark.parametrize("kind", DAMAGED)
def test_a_gpu_computes_the_same(device, kind, monkeypatch):
    monkeypatch.chdir(FOLDER / "data")
    graph = copy.deepcopy(PIPELINES[kind]) | {"batch_size": 7}
    del graph["nodes"][0]["args"]["random_shuffle"]
    flip = {"op": "flip", "inputs": ["upright"], "outputs": ["flipped"], "device": "cpu" if device == "cpu" else "gpu"}
    graph["nodes"] += [
        {"op": "reshape", "inputs": graph["outputs"][:1], "args": {"layout": "HWC"}, "outputs": ["upright"]},
        flip,
    ]
    pipeline = feedline.Pipeline.deserialize(json.dumps(graph | {"outputs": ["flipped"]}))
    assert [sample.tolist() for sample in run_on(device, pipeline)[0]] == [[[[index]] * 2] * 2 for index in range(7)]
