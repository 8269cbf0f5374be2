"""The operators that compute only a window or a header, against the longer way round."""

import struct
import zlib

import numpy as np
import pytest

import feedline
from feedline import fn, types
from tests.server.ops.decoders.image_files import files
from tests.support import assert_same, compute, noise


@pytest.mark.slow
def test_decoders_of_a_window_give_that_part_of_the_whole(device):
    random = np.random.default_rng(0)
    anchors, shapes = (list(random.uniform(0.1, 0.5, (5, 2)).astype(np.float32)) for _ in range(2))

    def graph(x, anchor, shape):
        whole, box = fn.decoders.image(x), {"start": [3, 4], "rel_end": [1, 0.5], "axes": [0, 1]}
        window = {"crop": [20, 11], "crop_pos_x": anchor[0], "crop_pos_y": 1.0}
        cut = fn.decoders.image_crop(x, **window), fn.decoders.image_slice(x, anchor, shape)
        want = fn.crop(whole, **window), fn.slice(whole, anchor, shape), fn.slice(whole, **box)
        return *cut, fn.decoders.image_slice(x, **box), *want

    results = compute(device, graph, files(), anchors, shapes)
    for got, want in zip(results[:3], results[3:], strict=True):
        assert_same(got, want)


@pytest.mark.slow
def test_peeking_needs_only_the_header():
    def graph(x):
        stored = fn.peek_image_shape(x, adjust_orientation=False, image_type=types.ANY_DATA, dtype=types.FLOAT)
        return fn.peek_image_shape(x), stored

    huge = bytearray(files()[3])
    huge[16:24] = struct.pack(">II", 13000, 12000)  # too large to decode
    huge[29:33] = struct.pack(">I", zlib.crc32(huge[12:29]))
    upright, stored = compute("cpu", graph, [*(file[:-100] for file in files()[:3]), np.frombuffer(huge, np.uint8)])
    assert_same(upright, list(np.int64([[45, 70, 3], [70, 45, 3], [33, 50, 3], [12000, 13000, 3]])))
    assert_same(stored, list(np.float32([[45, 70, 3], [45, 70, 3], [33, 50, 1], [12000, 13000, 4]])))


REFUSED_OF_FILES = {
    "a 40x5 window does not fit a 33x50 image": lambda x: fn.decoders.image_crop(x, crop=[40, 5]),
    r"sample 1.*to \[5, 50\] is empty or leaves": lambda x: fn.decoders.image_slice(x, start=[0, 0], end=[50, 5]),
    r"from \[-1, 0\]": lambda x: fn.decoders.image_slice(x, start=[0, -1], shape=[5, 5]),
    "is empty": lambda x: fn.decoders.image_slice(x, start=[2, 2], shape=[0, 5]),
    "names the axis 'C'": lambda x: fn.decoders.image_slice(x, start=[1], axis_names="C"),
    "give the box": lambda x: fn.decoders.image_slice(x),
    "not an image": lambda x: fn.peek_image_shape(x[5:]),
    "needs the bytes of files": lambda x: fn.peek_image_shape(fn.decoders.image(x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", REFUSED_OF_FILES)
def test_refused_of_files(message):
    with pytest.raises(feedline.FeedlineError, match=message):
        compute("cpu", REFUSED_OF_FILES[message], files())


@pytest.mark.slow
def test_resize_crop_mirror_is_its_three_steps(device):
    def graph(x, mirror):
        size, window = {"size": [9, 14, -30]}, {"crop": [4, 9, 11], "crop_pos_x": 0.2, "crop_pos_z": 1.0}
        return fn.resize_crop_mirror(x, mirror=mirror, **size, **window), fn.crop(fn.resize(x, **size), **window)

    volumes = noise([(6, 20, 31, 2), (12, 9, 18, 2), (3, 30, 8, 2)], np.float32)
    got, cropped = compute(device, graph, volumes, list(np.int32([0, 3, 4])), layout="DHWC")
    assert_same(got, list(map(np.flip, cropped, [(), (1, 2), 0])), atol=1e-3)


@pytest.mark.slow
def test_a_window_beyond_the_resized_image_repeats_its_edge(device):
    (image,) = noise([(4, 6, 3)], np.float32)
    got = compute(device, lambda x: fn.resize_crop_mirror(x, size=[4, 6], crop=[8, 6]), [image])
    assert_same(got, [np.pad(image, [(2, 2), (0, 0), (0, 0)], "edge")], atol=1e-3)


@pytest.mark.slow
def test_tensor_resize_changes_other_axes_in_each_sample(device):
    tensors = noise([(2, 4, 6, 2, 4, 3)] * 4, np.float32)
    sizes = [(1, 2, 3, 2, 4, 3), (2, 4, 3, 2, 2, 3), (2, 4, 6, 2, 4, 3), (2, 4, 6, 2, 2, 3)]

    def halved(tensor, size):
        pairs = [extent for new, old in zip(size, tensor.shape, strict=True) for extent in (new, old // new)]
        return tensor.reshape(pairs).mean(axis=tuple(range(1, 12, 2)))

    got = compute(device, lambda x, s: fn.tensor_resize(x, sizes=s, antialias=False), tensors, list(np.float32(sizes)))
    assert_same(got, list(map(halved, tensors, sizes)), atol=1e-3)


@pytest.mark.slow
def test_tensor_resize_keeps_the_aspect_ratio_of_the_chosen_axes_alone():
    def graph(x):
        return fn.tensor_resize(x, sizes=[10, 12], axes=[0, 1], mode="not_larger"), fn.resize(x, size=[8, 12])

    assert_same(*compute("cpu", graph, noise([(20, 30, 3)])))


REFUSED_OF_TENSORS = {
    "either 'sizes' or 'scales'": {},
    "span more than three": {"scales": 2},
    "Give those, not 'scales'": {"scales": 2, "mode": "not_larger"},
    "one for each of the 2 axes": {"sizes": [1, 2, 3], "axes": [0, 1]},
    "pixels across": {"scales": 1e30, "axes": [0]},
}


@pytest.mark.parametrize("message", REFUSED_OF_TENSORS)
def test_refused_of_tensors(message):
    with pytest.raises(feedline.FeedlineError, match=message):
        compute("cpu", lambda x: fn.tensor_resize(x, **REFUSED_OF_TENSORS[message]), noise([(2, 3, 4, 5)]))
