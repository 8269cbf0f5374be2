import numpy as np
import pytest

import feedline
from feedline import fn, types
from tests.server.ops.regions import random_regions
from tests.support import assert_same, compute, noise

SHAPES = [(7, 9, 3), (40, 131, 3), (0, 4, 3), (1, 1, 3)]


def planar(samples):
    return [np.ascontiguousarray(sample.transpose(2, 0, 1)) for sample in samples]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_paste(device, layout):
    images, ratios = noise(SHAPES), [np.float32(ratio) for ratio in (2.5, 1.25, 3, 1)]
    stored = planar if layout == "CHW" else list

    def graph(images, ratio):
        return fn.paste(images, ratio=ratio, paste_x=0.75, paste_y=1, fill_value=[1, 2, 3], min_canvas_size=3)

    want = []
    for image, ratio in zip(images, ratios, strict=True):
        height, width = (max(int(ratio * extent), 3) for extent in image.shape[:2])
        want.append(np.tile(np.uint8([1, 2, 3]), (height, width, 1)))
        left = int(0.75 * (width - image.shape[1]))
        want[-1][height - len(image) :, left : left + image.shape[1]] = image
    assert_same(compute(device, graph, stored(images), ratios, layout=layout), stored(want))


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "dtype"), [("HWC", np.uint8), ("CHW", np.float32)])
def test_grid_mask(device, layout, dtype):
    images, stored = [image // 2 + 1 for image in noise(SHAPES, dtype)], planar if layout == "CHW" else list
    angles = [np.float32(angle) for angle in (-2.1, 0.4, 1, 0)]

    def graph(images, angle):
        turned = fn.grid_mask(images, tile=11, ratio=0.6, angle=angle, shift_x=2.25, shift_y=-30.5)
        return turned, *(fn.grid_mask(images, tile=10, ratio=ratio) for ratio in (0.3, 0, 1))

    turned, straight, none, whole = compute(device, graph, stored(images), angles, layout=layout)
    want_turned, want_straight = [], []
    for image, angle in zip(images, map(float, angles), strict=True):
        y, x = np.indices(image.shape)[:2]
        u, v = x * np.cos(angle) - y * np.sin(angle) - 2.25, x * np.sin(angle) + y * np.cos(angle) + 30.5
        want_turned.append(image * ((u % 11 >= 6.6) | (v % 11 >= 6.6)))
        want_straight.append(image * ((x % 10 >= 3) | (y % 10 >= 3)))
    assert_same(turned + straight + none, stored(want_turned + want_straight + images))
    assert not any(sample.any() for sample in whole)


@pytest.mark.slow
@pytest.mark.parametrize(("frames", "dtype"), [((), np.uint8), ((2,), np.float32)])
def test_multi_paste_from_other_rows(device, frames, dtype):
    images = noise([(*frames, *shape) for shape in [*SHAPES, (300, 300, 3), (200, 330, 3)]], dtype)
    # Large enough for the CPU to cut the batch into runs.
    arguments, want = random_regions(images, [4, 0, 9, 1, 6, 5], (200, 250))

    def graph(images, *parts):
        made_by_a_kernel = images[:, :, :] if frames else fn.flip(fn.flip(images))
        return fn.multi_paste(made_by_a_kernel, output_size=[200, 250], **dict(zip(arguments, parts, strict=True)))

    assert_same(
        compute(device, graph, images, *arguments.values(), layout="F" * len(frames) + "HWC", num_threads=3), want
    )


@pytest.mark.slow
def test_multi_paste_from_several_inputs_by_fractions(device):
    backs, (patch,) = noise([(8, 10, 3), (20, 30, 3)]), noise([(5, 7, 3)], seed=1)

    def graph(backs):
        fractions = {"in_anchors_rel": [0, 0, 0.5, 0.5], "shapes_rel": np.float32([[1, 1], [0.5, 0.5]])}
        return fn.multi_paste(backs, patch, out_anchors_rel=[0, 0, 0.3, 0.55], dtype=types.FLOAT, **fractions)

    want = [back.astype(np.float32) for back in backs]
    want[0][2:5, 5:9] = want[1][6:9, 16:20] = patch[2:, 3:]
    assert_same(compute(device, graph, backs, layout="HWC"), want)


@pytest.mark.slow
def test_an_argument_of_multi_paste_is_not_fused_away():
    def graph(images, half):
        size = half * 2
        return fn.multi_paste(images, output_size=size), size + 1

    canvases, _ = compute("cpu", graph, noise([(2, 2, 1)]), [np.int32([1, 3])])
    assert canvases[0].shape == (2, 6, 1)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda x: fn.paste(x, ratio=2, fill_value=[1, 2]), "2 values"),
        (lambda x: fn.paste(x, ratio=1e38, fill_value=0), "the limit"),
        (lambda x: fn.paste(x, ratio=2, fill_value=0, paste_x=1.5), "from 0 to 1"),
        (lambda x: fn.grid_mask(x, tile=0), "1 or more"),
        (lambda x: fn.grid_mask(fn.transpose(x)), "H and then W"),
        (lambda x: fn.multi_paste(x, in_ids=[2]), "names the row 2, but this batch has only 2"),
        (lambda x: fn.multi_paste(x, x, in_ids=[0]), "rows of one input"),
        (lambda x: fn.multi_paste(x, x * 1.0), "one type and layout"),
        (lambda x: fn.multi_paste(x, x[:, :, :1]), "only in height and width"),
        (lambda x: fn.multi_paste(x, in_ids=[1]), r"to \[6, 5\], leaves the canvas, whose height and width are \[4, 5"),
        (lambda x: fn.multi_paste(x, in_anchors=[5, 0]), "leaves its image"),
        (lambda x: fn.multi_paste(x, shapes=[2**62, 1]), "leaves its image"),
        (lambda x: fn.multi_paste(x, shapes=[1, 1, 1, 1]), "4 values, but needs two for each of 1"),
        (lambda x: fn.multi_paste(x, output_size=[2**40, 2**40]), "the limit"),
    ],
)
def test_refusals(graph, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        compute("cpu", graph, noise([(4, 5, 3), (6, 5, 3)]), layout="HWC")
