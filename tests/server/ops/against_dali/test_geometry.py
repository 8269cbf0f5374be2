"""Warps, matrices and windows, compared with DALI on the CPU."""

import importlib

import numpy as np
import pytest

import feedline
from tests.server.ops.decoders.image_files import files
from tests.support import assert_same, noise

pytestmark = pytest.mark.dali

ANGLES = list(np.float32([45, -45, 135, 225, 0, 90, *np.random.default_rng(0).uniform(-400, 400, 14)]))
SIDES = np.random.default_rng(1).integers(3, 30, (20, 3))
FRACTIONS = np.random.default_rng(2).uniform(0.1, 0.5, (2, 20, 2)).astype(np.float32)
# Each is a batch and its layout.
VALUES = {
    "image": lambda: (noise([(h, w, 3) for _, h, w in SIDES]), "HWC"),
    "unnamed": lambda: (noise([(2, h, w, 3) for _, h, w in SIDES]), ""),
    "volume": lambda: (noise([(*sides, 1) for sides in SIDES], np.float32), "DHWC"),
    "video": lambda: (noise([(3, h, w, 3) for _, h, w in SIDES]), "FHWC"),
    "file": lambda: (files() * 4, ""),
    "angle": lambda: (ANGLES, ""),
    "angles": lambda: ([angle * np.float32([1, 0.3, -0.7]) for angle in ANGLES], "F"),
    "anchor": lambda: (list(FRACTIONS[0]), ""),
    "extent": lambda: (list(FRACTIONS[1]), ""),
}
CASES = [
    "fn.rotate(image, angle=angle, fill_value=300)",
    "fn.rotate(image, angle=angle, fill_value=-3.4, dtype=types.FLOAT, keep_size=True)",
    "fn.rotate(unnamed, angle=angle, size=[7.5, 0.2], keep_size=True)",
    "fn.rotate(volume, angle=angle, axis=[1, -2, 3], fill_value=3)",
    "fn.rotate(video, angle=angles)",
    "fn.warp_affine(image, T.shear(shear=anchor, center=[5, 6]), inverse_map=False, fill_value=128)",
    "fn.warp_affine(video, matrix=T.rotation(T.translation(offset=anchor), angle=angles))",
    "fn.experimental.warp_perspective(image, matrix=[1, 0.25, -3, 0.125, 1, -2, 0, 0, 1], border_mode='reflect_101')",
    "fn.sphere(image, interp_type=types.INTERP_LINEAR, fill_value=7.7)",
    "fn.water(image, interp_type=types.INTERP_LINEAR, ampl_x=2.0, ampl_y=1.0, phase_x=0.3)",
    "T.rotation(angle=angles, axis=[1, 2, 3], center=[3, 2, 1])",
    "T.combine(T.shear(angles=anchor), T.scale(scale=extent, center=anchor), reverse_order=True)",
    "T.crop(from_start=anchor, to_start=extent, to_end=[-2], absolute=True)",
    "fn.coord_transform(video, MT=T.rotation(angle=angles, axis=[1, 1, 0], center=[9, 9, 9]), dtype=types.UINT8)",
    "fn.resize_crop_mirror(image, resize_shorter=15, crop=[9, 17], crop_pos_x=anchor[0], mirror=3)",
    "fn.tensor_resize(image, scales=extent * 4, axis_names='WH', size_rounding='ceil', alignment=anchor)",
    "fn.tensor_resize(volume, sizes=[4.6, -9], axes=[0, 2], roi_start=anchor, roi_end=[0.9, 1], roi_relative=True)",
    "fn.peek_image_shape(file)",
    "fn.peek_image_shape(file, image_type=types.ANY_DATA, adjust_orientation=False)",
    "fn.decoders.image_crop(file, crop_h=20.0, crop_w=11.0, crop_pos_x=anchor[0])",
    "fn.decoders.image_slice(file, anchor, extent)",
    "fn.decoders.image_slice(file, rel_start=anchor, shape=[9, 5], axes=[-2, -1])",
]


def evaluate(package, case):
    def source(samples, layout):
        return package.fn.external_source(lambda: samples, layout=layout)

    @package.pipeline_def(batch_size=len(ANGLES), num_threads=1, device_id=None, prefetch_queue_depth=1)
    def graph():
        used = {name: source(*make()) for name, make in VALUES.items() if name in compile(case, "", "eval").co_names}
        return eval(case, {"fn": package.fn, "T": package.fn.transforms, "types": package.types, **used})

    (output,) = graph().run()
    return [np.array(output.at(i)) for i in range(len(output))], str(output.layout())


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_dalis(case):
    got, layout = evaluate(feedline, case)
    want, wanted_layout = evaluate(importlib.import_module("nvidia.dali"), case)
    assert layout == wanted_layout
    is_exact = "decoders" in case or "peek" in case
    assert_same(got, want, atol=0 if is_exact else 1 if got[0].dtype == np.uint8 else 1e-5 if case[0] == "T" else 0.01)
