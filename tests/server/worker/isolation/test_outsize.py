"""One sample that is too large for a worker, among sound ones."""

import os

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import fn
from tests.harness.service import Service, indices

pytestmark = pytest.mark.slow

SAMPLES, OUTSIZE = 24, 17


def write_images(folder, side):
    folder.mkdir()
    for index in range(SAMPLES):
        Image.new("RGB", (16, 16), (index, 0, 0)).save(folder / f"{index:02}.png")
    Image.new("1", (side, side)).save(folder / f"{OUTSIZE}.png")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("outsize")
    for name, side in {"pixels": 6000, "wide": 3000, "twice": 6000, "pair": 1800, "bytes": 16, "both": 6000}.items():
        write_images(root / name, side)
    Image.new("1", (1790, 1790)).save(root / f"pair/{OUTSIZE + 1}.png")
    Image.new("1", (6000, 6000)).save(root / f"twice/{OUTSIZE - 4}.png")
    os.truncate(root / f"bytes/{OUTSIZE}.png", 80 << 20)
    os.truncate(root / f"both/{OUTSIZE}.png", 28 << 20)  # there is room for this file, and little else
    return root


@pytest.fixture(scope="module")
def small(root):
    with Service(root) as running:
        running.add_worker("cpu", "--memory", "64MiB")
        yield running


def images(folder, then=lambda image: fn.resize(image, size=[8, 8]), batch_size=4):
    pipeline = feedline.Pipeline(batch_size, seed=1)
    pipeline.set_outputs(then(fn.decoders.image(fn.readers.file(file_root=str(folder))[0])))
    return pipeline


STAGES = {
    "the file": lambda: images("bytes"),
    "the pixels": lambda: images("pixels"),
    "the pixels of a large file": lambda: images("both", lambda image: fn.resize(image, size=[300, 300])),
    "an operator": lambda: images("wide", lambda image: fn.resize(fn.cast(image, dtype=np.float32), size=[8, 8])),
    "the output": lambda: images("wide", lambda image: image),
}


@pytest.mark.parametrize("stage", STAGES)
def test_it_is_named_skipped_and_listed(small, stage):
    client, words = small.client, rf"sample {OUTSIZE} \({OUTSIZE}.png\): it is too large.* --memory allows 64.0 MiB"
    client.register("one", STAGES[stage]())
    with client.loader("one", ragged=True) as loader, pytest.raises(feedline.DataError, match=words):
        indices(loader)
    stand_ins = set()
    for batch_size in (1, 4):
        with client.loader("one", on_error="skip", ragged=True, batch_size=batch_size) as loader:
            rows = [row for batch in loader for row in zip(batch.indices.tolist(), batch.mask, strict=True)]
            assert [sample.index for sample in loader.bad_samples] == [OUTSIZE]
        assert [index for index, is_own in rows if is_own] == [n for n in range(SAMPLES) if n != OUTSIZE]
        stand_ins.add(rows[OUTSIZE])
    assert len(stand_ins) == 1
    assert [sample.name for sample in client.check("one")] == [f"{OUTSIZE}.png"]


@pytest.mark.parametrize("side", [1500, 4000], ids=["together", "each"])
def test_samples_that_are_all_alike_are_not_blamed(small, side):
    small.client.register("alike", images("pixels", lambda image: fn.resize(image, size=[side, side])))
    refusal = pytest.raises(feedline.LimitError, match=r"raise --memory\.$")
    with small.client.loader("alike", on_error="skip") as loader, refusal:
        next(iter(loader))


def test_one_that_fits_alone_is_not_bad_and_is_pointed_out_if_its_batch_does_not(small):
    small.client.register("pair", images("pair", lambda image: image))
    with small.client.loader("pair", on_error="skip", ragged=True, batch_size=1) as loader:
        assert indices(loader) == list(range(SAMPLES))
    refusal = pytest.raises(feedline.LimitError, match=rf"Sample {OUTSIZE} \({OUTSIZE}.png\) is [\d,]+ times as large")
    with small.client.loader("pair", on_error="skip", ragged=True) as loader, refusal:
        indices(loader)


def test_one_is_not_bad_because_others_have_the_memory(small):
    small.client.register("pair", images("pair", lambda image: image))
    options = {"on_error": "skip", "ragged": True, "batch_size": 1}
    with small.client.loader("pair", **options) as first, small.client.loader("pair", timeout=3, **options) as second:
        indices(first)
        with pytest.raises(feedline.LimitError, match="in use"):
            indices(second)
        assert not second.bad_samples


def test_a_worker_with_room_for_it_makes_its_batch(root, caplog):
    with Service(root) as service:
        service.add_worker("cpu", "--memory", "64MiB")
        service.add_worker()
        service.client.register("one", images("twice"))
        for rank in range(2):  # each has one of the workers, and one of the samples
            with service.client.loader("one", on_error="skip", rank=rank, world_size=2, workers=1) as loader:
                assert len(indices(loader)) == SAMPLES // 2 and not loader.bad_samples
    assert "is left out" in caplog.text


def test_it_is_named_in_process_too(root, monkeypatch):
    monkeypatch.setattr("feedline_server.engine.core.usable_memory", lambda: 64 << 20)
    pipeline = images(root / "pixels")
    for _ in range(OUTSIZE // 4):
        pipeline.run()
    with pytest.raises(feedline.DataError, match=rf"sample {OUTSIZE} \({OUTSIZE}.png\): it is too large"):
        pipeline.run()
    with pytest.raises(feedline.LimitError, match=r"a smaller batch\.$"):
        images(root / "wide", lambda image: fn.resize(image, size=[4000, 4000])).run()
