import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline.fn import experimental
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.support import compute, pipeline_of

TILES = {"tiles_x": 2, "tiles_y": 2, "clip_limit": 2}


def given(*shape, dtype="uint8", layout=""):
    return fn.zeros(shape=shape or [4, 6, 3], dtype=dtype, layout=layout)


def remap(*shape, dtype="float32", layout="", **arguments):
    return experimental.remap(given(), *[given(*shape, dtype=dtype, layout=layout)] * 2, **arguments)


GRAPHS = [
    (lambda: fn.jpeg_compression_distortion(given(dtype="float32")), "is float32, and must be uint8. Convert it"),
    (lambda: fn.jpeg_compression_distortion(given(4, 6, 1)), "needs RGB, but the image has 1 channels"),
    (lambda: fn.jpeg_compression_distortion(given(layout="CHW")), "the layout 'CHW', and must be HWC or FHWC"),
    (lambda: fn.jitter(given(), nDegree=0), "'nDegree' must be"),
    (lambda: fn.jitter(given(2, 4, 6, 3, layout="DHWC")), "not volumes"),
    (lambda: fn.clahe(given(), tiles_x=2, tiles_y=2), "'clip_limit'"),
    (lambda: fn.clahe(given(), **TILES | {"tiles_x": 257}), "'tiles_x' must be"),
    (lambda: fn.clahe(given(4, 6, 4), **TILES), "the image has 4. Pass luma_only=False"),
    (lambda: fn.debayer(given(), blue_position=0), "needs 1 channel, and the image has 3"),
    (lambda: fn.debayer(given(4, 5), blue_position=0), "must be even, not [4, 5]"),
    (lambda: fn.debayer(given(4, 6), blue_position=[0, 2]), "'blue_position' must be"),
    (lambda: fn.debayer(given(4, 6), blue_position=[0, 1, 0]), "'blue_position' has 3 values"),
    (lambda: fn.debayer(given(4, 6), blue_position=0, algorithm="vng_ocv"), 'not supported. Use "edgeaware_ocv"'),
    (lambda: experimental.median_blur(given(), window_size=[3, 4]), "is [3, 4], but both sides must be odd"),
    (lambda: experimental.median_blur(given(), window_size=129), "'window_size' must be"),
    (lambda: experimental.dilate(given(dtype="int32")), "is int32, and must be uint8, uint16 or float32"),
    (lambda: experimental.erode(given(), anchor=[0, 3]), "the anchor [0, 3] lies outside a mask of [3, 3]"),
    (lambda: experimental.erode(given(), mask_size=fn.per_frame(np.int32([[3, 3]]))), "does not start with F"),
    (lambda: remap(4, 6, dtype="int32"), "'mapx' is int32, and must be float32"),
    (lambda: remap(6, 4), "'mapx' has the shape [6, 4], and needs the image's, [4, 6]"),
    (lambda: remap(4, 6, 2), "'mapx' has the shape [4, 6, 2]"),
    (lambda: remap(24), "'mapx' has 1 axes, and needs H and W"),
    (lambda: remap(1, 4, 6, layout="FHW"), "'mapx' is given for each frame"),
    (lambda: remap(4, 6, interp=types.INTERP_CUBIC), "'interp' must be one of"),
]


@pytest.mark.parametrize(("graph", "message"), GRAPHS, ids=[message for _, message in GRAPHS])
def test_refused_without_any_data(graph, message):
    with pytest.raises(feedline.ArgumentError) as refusal:
        CheckedGraph(pipeline_of(graph(), 1).to_dict())
    assert message in str(refusal.value)


MAP = np.zeros((2, 4, 4), np.float32)
# Of the three videos, the last has three frames, and its number is 4.
SAMPLES = [
    (lambda x, n: experimental.median_blur(x, window_size=n), "'window_size' is [4, 4], but both sides must be odd"),
    (lambda x, n: experimental.dilate(x, mask_size=4, anchor=n), "the anchor [4, 4] lies outside a mask of [4, 4]"),
    (lambda x, n: fn.debayer(x, blue_position=n), "'blue_position' must be a finite number from 0 to 1, not 4"),
    (lambda x, n: experimental.remap(x, fn.per_frame(MAP), MAP[0]), "is given for 2 frames, and the sample has 3"),
]


@pytest.mark.parametrize(("graph", "message"), SAMPLES, ids=["median_blur", "dilate", "debayer", "remap"])
def test_refused_by_sample(graph, message):
    videos = [np.zeros((frames, 4, 4, 1), np.uint8) for frames in (2, 2, 3)]
    with pytest.raises(feedline.DataError, match="sample 2 of the batch") as refusal:
        compute("cpu", graph, videos, list(np.int32([1, 1, 4])), layout="FHWC")
    assert message in str(refusal.value)
