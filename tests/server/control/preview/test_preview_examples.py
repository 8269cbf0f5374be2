"""Previews of the pipelines in examples/, held against what a loader gets."""

import numpy as np
import pytest
import soundfile

from examples import detection, segmentation_3d, speech
from feedline_server.control.preview.painting import colour_of
from tests.examples.datasets import decoded, store_scans, store_scenes
from tests.harness.service import Service
from tests.server.control.preview.tiles import rows_of, tiles_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("examples")) as running:
        running.add_worker()
        yield running


def shown(service, name, pipeline):
    service.client.register(name, pipeline)
    rows = rows_of(service.client, name)  # first, since a loader can wait longer for kernels to compile
    return zip(tiles_of(service, name), rows, strict=True)


def test_detection(examples):
    store_scenes(examples.data_root)
    pipeline = detection.training_input("scenes.json", "scenes", batch_size=5)
    for tile, (_, _, offsets, labels) in shown(examples, "detection", pipeline):
        found = set(labels.tolist()) - {0}
        assert set(tile["label"].split(", ")) == {["red", "green", "blue"][label - 1] for label in found}
        for label in found:
            left, top, right, bottom = decoded(offsets)[labels == label][0].round().astype(int)
            sides = tile["pixels"][top:bottom, [left, right - 1]]
            assert (sides == colour_of(label)).all(axis=2).mean() > 0.6  # another box or a tag may cover some


def test_segmentation(examples):
    store_scans(examples.data_root / "scans")
    pipeline = segmentation_3d.training_input("scans", 16, 0.6, batch_size=4)
    objects = 0
    for tile, (case, _, mask) in shown(examples, "segmentation", pipeline):
        coloured = np.ptp(tile["pixels"][8::16, 8::16], axis=2) > 0
        assert any((coloured == (plane > 0)).all() for plane in mask[0]) and coloured.any() == mask.any()
        assert tile["label"] == (f"mask: {case + 1}" if mask.any() else None)
        objects += mask.any()
    assert objects > 2


def test_speech(examples):
    (folder := examples.data_root / "clips" / "rising").mkdir(parents=True)
    time = np.arange(24_000) / 16_000
    soundfile.write(folder / "0.wav", 0.4 * np.sin(2 * np.pi * (200 + 2000 * time) * time), 16_000)
    ((tile, (_, features, *_)),) = shown(examples, "speech", speech.speech_input("clips", batch_size=2))
    columns = (np.arange(features.shape[1]) + 0.5) * tile["width"] // features.shape[1]
    light = tile["pixels"][::-2, columns.astype(int)].sum(axis=2, dtype=int)
    assert np.corrcoef(light.ravel(), features.ravel())[0, 1] > 0.95
    assert (tile["name"], tile["label"]) == ("rising/0.wav", "rising")
