"""Small data sets for the examples, whose right answers are known."""

import json

import numpy as np
from PIL import Image

from examples.detection import OFFSET_STDS, SIDE, ssd_anchors

CASES, PATCH = 10, 16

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


def store_scans(folder):
    """Each has one small, bright block, whose label tells the case. The first is thinner than a patch."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for case in range(CASES):
        mask = np.zeros((1, 12 if case == 0 else 50 + case, 60, 70 - case), np.uint8)
        z, y, x = random.integers(np.subtract(mask.shape[1:], 8))
        mask[0, z : z + 6, y : y + 7, x : x + 8] = case + 1
        mask[0, z : z + 2, y : y + 2, x : x + 2] = 0  # a notch, by which flips show
        np.save(folder / f"case_{case}_x.npy", np.concatenate([mask > 0, mask > 0]) * np.float32([[[[20]]], [[[-20]]]]))
        np.save(folder / f"case_{case}_y.npy", mask)
