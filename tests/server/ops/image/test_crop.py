import numpy as np
import pytest

import feedline
from feedline import fn, types
from tests.support import apply, assert_same, noise


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, np.bool_])
def test_crop_and_flip_move_any_type_exactly(device, dtype):
    images = [(image.astype(np.int64) * (2**54 + 1) % 2**62) for image in noise([(9, 12, 3), (30, 8, 3)])]
    images = [image if dtype == np.int64 else (image % 251 // 100).astype(dtype) for image in images]
    got = apply(device, lambda x: fn.flip(fn.crop(x, crop=[5, 6], crop_pos_x=1, crop_pos_y=0), vertical=1), images)
    assert_same(got, [image[:5, -6:][::-1, ::-1] for image in images])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_padding_is_mirrored_with_the_image(device, dtype):
    images = noise([(4, 3, 3), (0, 0, 3)], dtype)
    options = {"crop": [6, 8], "crop_pos_x": 0, "out_of_bounds_policy": "pad", "fill_values": [1, 2, 3], "mirror": 1}
    got = apply(device, lambda x: fn.crop_mirror_normalize(x, mean=10, output_layout="", **options), images)
    want = np.tile(np.float32([1, 2, 3]), (2, 6, 8, 1))
    want[0, 1:5, 5:] = images[0][:, ::-1] - 10.0
    assert_same(got, list(want))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_mean_and_std_can_differ_between_samples(device, dtype):
    # Enough rows to be cut into several runs on the CPU.
    images, means = noise([(120, 130, 3)] * 30, dtype), np.arange(90, dtype=np.float32).reshape(30, 3)
    mean, std = fn.external_source(lambda: means), fn.external_source(lambda: means[:, :1] + 1)
    got = apply(device, lambda x: fn.crop_mirror_normalize(x, mean=mean, std=std), images)
    assert_same(got, [((x - m) / (m[0] + 1)).transpose(2, 0, 1) for x, m in zip(images, means, strict=True)], 1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(("policy", "fill", "added"), [("error", 7, 0), ("pad", 7, 7), ("pad", [7, 8, 9], 0)])
def test_what_an_added_channel_holds(device, dtype, policy, fill, added):
    options = {"pad_output": True, "out_of_bounds_policy": policy, "fill_values": fill, "mean": 1}
    (got,) = apply(device, lambda x: fn.crop_mirror_normalize(x, **options), [np.full((2, 2, 3), 5, dtype)])
    assert got[:, 0, 0].tolist() == [4, 4, 4, added]


def test_trim_to_shape(device):
    images = noise([(4, 20, 3), (20, 4, 3)])
    got = apply(device, lambda x: fn.crop(x, crop=[10, 10], out_of_bounds_policy="trim_to_shape"), images)
    assert_same(got, [images[0][:, 5:15], images[1][5:15]])


def test_a_window_that_does_not_fit_names_its_own_node_within_a_chain():
    with pytest.raises(
        feedline.DataError, match=r"^fn.crop \(test_crop.py:\d+\), sample 1 .* 9x9 window .* 8x30 image"
    ):
        apply("cpu", lambda x: fn.flip(fn.crop(fn.flip(x), crop=[9, 9])), noise([(30, 30, 3), (8, 30, 3)]))


def test_a_per_sample_argument_out_of_range_names_the_sample():
    positions = fn.external_source(lambda: np.float32([0.5, 1.5]))
    with pytest.raises(feedline.DataError, match=r"sample 1 .*'crop_pos_x' must be .* from 0 to 1, not 1.5"):
        apply("cpu", lambda x: fn.crop(x, crop=[2, 2], crop_pos_x=positions), noise([(4, 4, 3)] * 2))


def test_an_argument_may_come_from_a_kernel(device):
    flags = fn.cast(fn.external_source(lambda: np.float32([0.2, 0.9])), dtype=types.INT32)
    images = noise([(4, 4, 3)] * 2)
    assert_same(apply(device, lambda x: fn.flip(x, horizontal=flags), images), [images[0], images[1][:, ::-1]])
