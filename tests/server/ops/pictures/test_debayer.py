import numpy as np
import pytest
from scipy import ndimage

from feedline import fn
from tests.support import assert_same, compute, spread

POSITIONS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def demosaiced(mosaic, blue, algorithm="bilinear_ocv"):
    def weighted(image, weights):
        return ndimage.correlate(image, np.array(weights), mode="mirror")

    values, (y, x) = mosaic.astype(np.int64), (np.indices(mosaic.shape) + np.reshape(blue, (2, 1, 1))) % 2
    r, b = (weighted(values * ((y == odd) & (x == odd)), np.outer([1, 2, 1], [1, 2, 1])) for odd in (0, 1))
    g = weighted(values * (y != x), [[0, 1, 0], [1, 4, 1], [0, 1, 0]])
    along_x, along_y = weighted(values, [[2, 0, 2]]), weighted(values, [[2], [0], [2]])
    if algorithm == "default_npp":
        far = np.array([[1, 0, 0, 0, 1]])
        dx, dy = (np.abs(values - weighted(values, one) // 2) for one in (far, far.T))
        g = np.select([y != x, dx < dy, dy < dx], [g, along_x, along_y], g)
        return (np.dstack([r, g, b]) // 4).astype(mosaic.dtype)
    if algorithm == "edgeaware_ocv":
        dx, dy = np.abs(weighted(values, [[1, 0, -1]])), np.abs(weighted(values, [[1], [0], [-1]]))
        g = np.select([y != x, dy < dx], [g, along_y], along_x)
    colours = np.dstack([r, g, b]) / 4
    if algorithm == "gray_ocv":
        colours = colours @ np.rint([[0.299 * 2**14], [0.587 * 2**14], [0.114 * 2**14]]) / 2**14
    if min(mosaic.shape) > 2:
        colours = np.pad(colours[1:-1, 1:-1], [(1, 1), (1, 1), (0, 0)], "edge")
    return np.floor(colours + 0.5).astype(mosaic.dtype)


@pytest.mark.parametrize("algorithm", ["bilinear_ocv", "edgeaware_ocv", "gray_ocv", "default_npp"])
@pytest.mark.parametrize("dtype", ["uint8", pytest.param("uint16", marks=pytest.mark.slow)])
def test_each_algorithm_with_each_pattern(device, algorithm, dtype):
    random = np.random.default_rng(0)
    mosaics = [spread(random, shape, dtype) for shape in [(10, 34), (4, 4), (36, 6), (12, 64), (2, 2), (2, 8), (8, 8)]]
    mosaics[3] %= 4  # for ties
    mosaics[6][:] = np.iinfo(dtype).max
    blues = list(np.int32(POSITIONS * 2)[: len(mosaics)])
    got = compute(device, lambda x, blue: fn.debayer(x, blue_position=blue, algorithm=algorithm), mosaics, blues)
    assert_same(got, [demosaiced(*pair, algorithm) for pair in zip(mosaics, blues, strict=True)])


def test_a_pattern_for_each_frame(device):
    videos = [spread(np.random.default_rng(0), shape, "uint8") for shape in [(4, 6, 8), (2, 4, 10)]]
    blues = [np.int32(POSITIONS[-len(video) :]) for video in videos]

    def graph(x, blue):
        return fn.experimental.debayer(x, blue_position=fn.per_frame(blue)), fn.debayer(x, blue_position=1)

    by_frame, alike = compute(device, graph, videos, blues, layout="FHW")
    assert_same(by_frame, [np.stack(list(map(demosaiced, *pair))) for pair in zip(videos, blues, strict=True)])
    assert_same(alike, [np.stack([demosaiced(frame, (1, 1)) for frame in video]) for video in videos])


def test_the_default_follows_the_graph_and_not_the_worker(device):
    mosaics = [spread(np.random.default_rng(0), (6, 8), "uint8")]
    got = compute(device, lambda x: tuple(fn.debayer(one, blue_position=0) for one in (x, x.gpu())), mosaics)
    for samples, algorithm in zip(got, ("bilinear_ocv", "default_npp"), strict=True):
        assert_same(samples, [demosaiced(mosaics[0], (0, 0), algorithm)])
