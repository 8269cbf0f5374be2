import numpy as np
import pytest
from scipy import ndimage

from feedline import fn
from tests.server.ops.pictures.photos import photos
from tests.support import assert_same, compute

TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def equalized(plane, tiles_x, tiles_y, clip_limit):
    """Not rounded."""
    tiles = np.array([tiles_y, tiles_x])
    tile = plane.shape // tiles + (plane.shape % tiles).any()
    padded = np.pad(plane, [(0, more) for more in tile * tiles - plane.shape], "reflect")
    tables = np.empty((*tiles, 256))
    for y, x in np.ndindex(*tiles):
        counts = np.bincount(padded[y * tile[0] :, x * tile[1] :][: tile[0], : tile[1]].ravel(), minlength=256)
        if clip_limit:
            counts = counts.clip(max=max(int(clip_limit * tile.prod() / 256), 1))
            each, rest = divmod(tile.prod() - counts.sum(), 256)
            counts += each
            counts[:: 256 // max(rest, 1)][:rest] += 1
        tables[y, x] = np.rint(np.float32(counts.cumsum()) * (np.float32(255) / np.float32(tile.prod())))
    places = np.indices(plane.shape) / tile[:, None, None] - 0.5
    return ndimage.map_coordinates(tables, [*places, plane], order=1, mode="nearest")


def lab_of(image):
    levels = image / 255
    xyz = np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92) @ TO_XYZ.T / TO_XYZ.sum(axis=1)
    x, y, z = np.moveaxis(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116), -1, 0)
    return np.dstack([2.55 * (116 * y - 16), 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("options", [(4, 2, 2.0), (1, 1, 0.0), (3, 5, 40.0)], ids=str)
def test_each_channel_by_itself(device, options):
    """The sides divide by the tiles, or one does, or they are fewer than the tiles."""
    images = [
        image[..., :count].copy() for image, count in zip(photos([(60, 96), (30, 41), (2, 3)]), (1, 2, 3), strict=True)
    ]
    named = dict(zip(("tiles_x", "tiles_y", "clip_limit"), options, strict=True))
    got = compute(device, lambda x: fn.clahe(x, luma_only=False, **named), images, layout="HWC")
    for one, image in zip(got, images, strict=True):
        want = np.dstack([equalized(plane, *options) for plane in image.transpose(2, 0, 1)])
        np.testing.assert_allclose(one, want, 0, 0.501)


def test_colours_keep_all_but_their_lightness(device):
    def graph(x):
        return fn.clahe(x, tiles_x=2, tiles_y=2, clip_limit=3)

    frames = [image // 2 + 50 for image in photos([(40, 50)] * 2)]
    videos = [np.stack(frames), np.stack(frames)[..., :1].copy()]
    got = compute(device, graph, videos, layout="FHWC")
    assert_same(got, compute("cpu", graph, videos, layout="FHWC"))
    for frame, colour, gray in zip(frames, *got, strict=True):
        np.testing.assert_allclose(gray[..., 0], equalized(frame[..., 0], 2, 2, 3), 0, 0.501)
        want = lab_of(frame)
        want[..., 0] = equalized(np.rint(want[..., 0]).astype(int), 2, 2, 3)
        # A lightness that is rounded the other way moves by the table's slope, and some colours leave the gamut.
        assert (np.abs(lab_of(colour) - want).mean(axis=(0, 1)) < 1).all()
        assert np.abs(lab_of(frame) - want)[..., 0].mean() > 10
