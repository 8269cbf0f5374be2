"""Random arguments, compared with DALI on the CPU. docs/guides/porting.md lists the differences, avoided here."""

import importlib
import random

import numpy as np
import pytest

import feedline
from tests.server.ops.against_dali.random_graphs import KINDS, Case, evaluate
from tests.server.ops.against_dali.single_operator import run
from tests.support import assert_same, noise

pytestmark = pytest.mark.dali


def resize_options(pick, rank, channels):
    sizes = [pick.choice([pick.randint(2, 40), pick.uniform(2, 40), -pick.randint(3, 30)]) for _ in range(rank)]
    mode = pick.choice(["default", "stretch", "not_larger", "not_smaller"])
    options = pick.choice(
        [
            {"size": sizes, "mode": mode},
            {"resize_x": sizes[0], "mode": mode},
            {"resize_shorter": pick.randint(3, 30)},
            {"resize_longer": pick.randint(3, 30)},
        ]
    )
    region = {
        "roi_start": [pick.uniform(0, 0.4) for _ in range(rank)],
        "roi_end": [pick.uniform(0.6, 1) for _ in range(rank)],
        "roi_relative": True,
    }
    interp = pick.choice(["INTERP_LINEAR", "INTERP_CUBIC", "INTERP_LANCZOS3", "INTERP_TRIANGULAR"])
    for extra in (region, {"max_size": pick.randint(5, 30)}, {"antialias": False}, {"subpixel_scale": False}):
        options |= extra if pick.random() < 0.3 else {}
    return options | {"interp_type": interp}


def crop_options(pick, rank, channels):
    return {
        "crop": [pick.randint(1, 30) for _ in range(rank)],
        "out_of_bounds_policy": pick.choice(["pad", "trim_to_shape"]),
        "rounding": pick.choice(["round", "truncate"]),
        "fill_values": [pick.randint(0, 200) for _ in range(pick.choice([1, channels]))],
        **{f"crop_pos_{axis}": round(pick.random(), 1) for axis in "xyz"},
    }


def normalize_options(pick, rank, channels):
    tone = {"mean": [pick.uniform(0, 99) for _ in range(channels)], "std": [pick.uniform(1, 9)], "scale": 2.0}
    flags = {"mirror": pick.randrange(2), "pad_output": pick.random() < 0.3, "output_layout": "", "shift": 3.0}
    return crop_options(pick, rank, channels) | tone | flags


@pytest.mark.parametrize("argument", ["resize_shorter", "resize_y"])
def test_sizes_that_end_in_a_half_round_alike(argument):
    dali = importlib.import_module("nvidia.dali")
    images = noise([(h, w, 1) for h in range(2, 90) for w in range(h, 120) if w * 21 / h % 1 == 0.5])
    got, want = (run(package, "resize", {argument: 21}, images, "HWC")[0] for package in (feedline, dali))
    assert_same(got, want, atol=1)


@pytest.mark.parametrize(
    ("op", "make_options", "atol"),
    [("resize", resize_options, 1), ("crop", crop_options, 0), ("crop_mirror_normalize", normalize_options, 1e-3)],
)
def test_same_results(op, make_options, atol):
    dali, pick = importlib.import_module("nvidia.dali"), random.Random(0)
    for trial in range(300):
        layout, channels = pick.choice(["HWC", "HWC", "CHW", "FHWC", "DHWC"]), pick.choice([1, 3, 4])
        shapes = [[{"C": channels, "F": 2}.get(axis) or pick.randint(5, 40) for axis in layout] for _ in range(2)]
        samples = noise(shapes, pick.choice([np.uint8, np.int16, np.float32]), trial)
        options = make_options(pick, 3 if "D" in layout else 2, channels)
        print(layout, shapes, options)
        (got, got_layout), (want, want_layout) = (run(p, op, options, samples, layout) for p in (feedline, dali))
        assert got_layout == want_layout
        assert_same(got, want, atol)


@pytest.mark.parametrize("kind", KINDS)
def test_same_results_on_tensors(kind):
    dali, pick, compared = importlib.import_module("nvidia.dali"), random.Random(0), 0
    importlib.import_module("nvidia.dali.math")
    for _ in range(150):
        case = Case(pick)
        expression = getattr(case, kind)()
        print(case.dtype, case.layout, case.shapes, expression)
        try:
            got_layout, got = evaluate(feedline, expression, case.inputs)
        except feedline.FeedlineError:
            with pytest.raises((RuntimeError, ValueError, TypeError, IndexError)):
                evaluate(dali, expression, case.inputs)
            continue
        want_layout, want = evaluate(dali, expression, case.inputs)
        assert got_layout == want_layout
        assert_same(got, want, *((2e-3, 2e-5) if want[0].dtype.kind == "f" else ()))
        compared += 1
    assert compared > 100
