import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from examples.detection import OFFSET_STDS, SIDE, ssd_anchors
from tests.harness.service import Service
from tests.support import MEAN, ROOT, STD

pytestmark = pytest.mark.slow

IMAGES = 12


def store_scenes(folder):
    """A red, a green and a blue rectangle on grey, each in a corner of its own. They are the classes 1, 2 and 3."""
    random, images, objects = np.random.default_rng(0), [], []
    (folder / "scenes").mkdir()
    for number in range(IMAGES):
        half = random.integers(150, 220, 2)
        pixels = np.full((2 * half[1], 2 * half[0], 3), 110, np.uint8)
        for channel, corner in enumerate(random.permutation([(0, 0), (0, 1), (1, 0), (1, 1)])[:3]):
            (x, y), (width, height) = corner * half + random.integers(5, 40, 2), random.integers(50, 100, 2)
            pixels[y : y + height, x : x + width] = 30 + 190 * np.eye(3)[channel]
            box = [int(part) for part in (x, y, width, height)]
            objects.append({"id": len(objects), "image_id": number, "category_id": channel + 1, "bbox": box})
        Image.fromarray(pixels).save(folder / f"scenes/{number}.jpg", quality=95, subsampling=0)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": pixels.shape[1], "height": len(pixels)})
    categories = [{"id": label, "name": name} for label, name in enumerate(["red", "green", "blue"], 1)]
    (folder / "scenes.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )


def decoded(offsets):
    """Each anchor's box, in pixels."""
    near, far = np.hsplit(ssd_anchors() * SIDE, 2)
    shifts, scales = np.hsplit(offsets * OFFSET_STDS, 2)
    centres, sizes = (near + far) / 2 + shifts * (far - near), np.exp(scales) * (far - near)
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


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
