import io

import numpy as np
import pytest
from PIL import Image

from feedline import fn
from tests.server.ops.pictures.photos import photos
from tests.support import assert_same, compute, noise


def through_a_file(image, quality):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=int(np.clip(quality, 1, 100)), subsampling="4:2:0")
    return np.asarray(Image.open(file))


def test_the_pixels_are_those_of_libjpeg(device):
    """The sizes end before, on and after the edges of blocks, and libjpeg treats widths up to 4 differently."""
    sizes = [(1, 1), (9, 4), (2, 5), (16, 16), (18, 66), (33, 23), (24, 130)]
    images = [*photos(sizes), *noise([(*size, 3) for size in sizes])]
    images.append((images[-1] > 127) * np.uint8(255))
    qualities = np.int32([50, 75, 3, 100, 20, -5, 95, 90, 49, 300, 1, 99, 60, 10, 100])
    got = compute(device, lambda x, q: fn.jpeg_compression_distortion(x, quality=q), images, list(qualities))
    assert_same(got, [through_a_file(*pair) for pair in zip(images, qualities, strict=True)])


@pytest.mark.parametrize("by_frame", [False, True])
def test_each_frame_is_a_picture(device, by_frame):
    videos = [np.stack(photos([size] * count)) for size, count in (((20, 30), 3), ((7, 70), 2))]
    qualities = [np.int32([10, 50, 90] if by_frame else [50] * 3)[: len(video)] for video in videos]

    def graph(x, quality):
        return fn.jpeg_compression_distortion(x, quality=fn.per_frame(quality) if by_frame else None)

    want = [np.stack(list(map(through_a_file, *pair))) for pair in zip(videos, qualities, strict=True)]
    assert_same(compute(device, graph, videos, qualities, layout="FHWC"), want)
