import subprocess
import sys

import numpy as np
import pytest

from examples.detection import SIDE
from tests.examples.datasets import IMAGES, decoded, store_scenes
from tests.harness.service import Service
from tests.support import MEAN, ROOT, STD

pytestmark = pytest.mark.slow


def outline(image, channel):
    """The box of the pixels in which that channel stands out."""
    pixels = image.transpose(1, 2, 0) * STD + MEAN
    lead = pixels[..., channel] - np.delete(pixels, channel, axis=2).max(axis=2)
    y, x = np.nonzero(lead > lead.max() / 2)
    return [x.min(), y.min(), x.max() + 1, y.max() + 1]


def test_boxes_still_fit_their_objects(tmp_path):
    store_scenes(tmp_path)
    with Service(tmp_path) as service:
        service.add_worker()
        options = ["scenes.json", "scenes", "--control", service.url, "--batch-size", "5"]
        printed = subprocess.check_output([sys.executable, ROOT / "examples/detection.py", *options], text=True)
        with service.client.loader("detection", zero_copy=False) as loader:
            samples = [sample for _ in range(4) for batch in loader for sample in zip(*batch, strict=True)]
    matched = sum(np.count_nonzero(labels) for *_, labels in samples[:IMAGES])
    assert f"epoch 0: {IMAGES} images, in which {matched:,} anchors" in printed
    objects = []
    for image, offsets, labels in samples:
        assert (image.shape, offsets.shape, labels.shape) == ((3, SIDE, SIDE), (8732, 4), (8732,))
        objects.append(set(labels.tolist()) - {0})
        for label in objects[-1]:
            assert np.abs(decoded(offsets)[labels == label] - outline(image, label - 1)).max() < 3
    assert {len(found) for found in objects} == {1, 2, 3}  # crops drop objects, but never all
