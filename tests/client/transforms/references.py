"""Pictures, and torchvision's results on them. Importing this does not import torchvision."""

import numpy as np
import pytest
from PIL import Image

from feedline_server.recipe import PHOTOS


def torchvision(version):
    return pytest.importorskip("torchvision.transforms" + {"v1": "", "v2": ".v2"}[version])


def pictures(sides):
    photos = [Image.open(path) for path in sorted(PHOTOS.glob("*.jpg"))]
    return [np.array(photos[i % 4].resize((width, height), Image.NEAREST)) for i, (height, width) in enumerate(sides)]


def as_input(picture, backend):
    if backend == "pil":
        return Image.fromarray(picture)
    return pytest.importorskip("torch").from_numpy(picture).permute(2, 0, 1).contiguous()


def as_array(image):
    return np.asarray(image) if isinstance(image, Image.Image) else image.permute(1, 2, 0).numpy()


def results_of(step, images, backend="pil"):
    """As HWC arrays, after seeding torch."""
    pytest.importorskip("torch").manual_seed(0)
    return [as_array(step(as_input(image, backend))) for image in images]


def distances(got, want):
    assert [(one.shape, one.dtype) for one in got] == [(one.shape, one.dtype) for one in want]
    return [np.abs(one.astype(np.float64) - other) for one, other in zip(got, want, strict=True)]


def assert_near(got, want, mean, most):
    for distance in distances(got, want):
        assert distance.mean() <= mean and distance.max() <= most, (distance.mean(), distance.max())


def assert_distributed_alike(ours, theirs):
    """Each column, by Kolmogorov and Smirnov's distance. Equal distributions exceed this bound once in 10,000 times."""
    ours, theirs = (np.sort(np.reshape(rows, (len(rows), -1)), axis=0) for rows in (ours, theirs))
    for column, (one, other) in enumerate(zip(ours.T, theirs.T, strict=True)):
        marks = np.concatenate([one, other])
        below = [np.searchsorted(values, marks, side="right") / len(values) for values in (one, other)]
        assert np.abs(below[0] - below[1]).max() < 2.23 * np.sqrt(1 / len(one) + 1 / len(other)), column


def numbered(height, width):
    """A picture whose red is its row, and whose green is its column, both from 1."""
    rows, columns = np.mgrid[1 : height + 1, 1 : width + 1]
    return np.dstack([rows, columns, np.full_like(rows, 255)]).astype(np.uint8)
