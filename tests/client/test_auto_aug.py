"""The augmentations against Pillow and DALI, and the schemes by what they choose."""

import collections
import importlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import feedline
from feedline import fn, types
from feedline.auto_aug import augmentations, auto_augment, mixing, rand_augment, trivial_augment
from feedline.auto_aug.core import Policy, augmentation, signed_bin
from feedline_server.engine.compile import program
from feedline_server.ops.augment.round import Augment
from feedline_server.recipe import PHOTOS
from tests.support import assert_same, compute, noise, outputs_of

pytestmark = pytest.mark.slow

IMAGES = [
    np.array(Image.open(path).resize((50 + 7 * n, 40))) // 2 + 30 for n, path in enumerate(sorted(PHOTOS.glob("*.jpg")))
]
IMAGES[0][..., 1] = 99


def enhanced(kind, factor):
    return lambda image: kind(image).enhance(factor)


def moved(*matrix):
    return lambda image: image.transform(image.size, Image.AFFINE, matrix, fillcolor=(128,) * 3)


@pytest.mark.parametrize(
    ("name", "reference", "atol"),
    [
        ("brightness", enhanced(ImageEnhance.Brightness, 1.45), 1),
        ("contrast", enhanced(ImageEnhance.Contrast, 1.45), 1),
        ("color", enhanced(ImageEnhance.Color, 1.45), 1),
        ("sharpness", enhanced(ImageEnhance.Sharpness, 1.45), 1),
        ("posterize", lambda image: ImageOps.posterize(image, 2), 0),
        ("solarize", lambda image: ImageOps.solarize(image, 128), 0),
        ("solarize_add", lambda image: image.point(lambda level: level + 55 * (level < 128)), 0),
        ("invert", ImageOps.invert, 0),
        ("auto_contrast", ImageOps.autocontrast, 1),
        ("translate_y", moved(1, 0, 0, 0, 1, -20), 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_augmentation_at_half_strength_is_pillows(device, name, reference, atol):
    def graph(x):
        level = signed_bin(5, types.Constant([0])[0])
        return getattr(augmentations, name)(x, magnitude_bin=level, num_magnitude_bins=11, shape=x.shape())

    got = compute(device, graph, IMAGES, layout="HWC")
    want = [np.array(reference(Image.fromarray(image))) for image in IMAGES]
    # Pillow does not sharpen the outermost pixels.
    assert_same(*([image[1:-1, 1:-1] for image in images] for images in (got, want)), atol)


SUITES = [
    ("rand_augment", "get_rand_augment_suite", (False,)),
    ("rand_augment", "get_rand_augment_non_monotonic_suite", (True, None, (0.2, 0.4))),
    ("trivial_augment", "get_trivial_augment_wide_suite", (False,)),
    ("auto_augment", "get_image_net_policy", (True,)),
]


@pytest.mark.dali
@pytest.mark.parametrize(("module", "function", "args"), SUITES, ids=[suite[1] for suite in SUITES])
def test_every_augmentation_of_a_suite_is_dalis(module, function, args):
    def results(package):
        root, core, own = (
            importlib.import_module(package + name) for name in ("", ".auto_aug.core", f".auto_aug.{module}")
        )
        suite = getattr(own, function)(*args)
        suite = sorted(suite if isinstance(suite, list) else suite.augmentations.values(), key=lambda one: one.name)

        @root.pipeline_def(batch_size=4, num_threads=1, device_id=None, seed=0)
        def graph():
            x = root.fn.external_source(lambda: IMAGES, layout="HWC")
            level, sign = (
                root.fn.external_source([[np.array(n, np.int32) for n in v]], cycle=True)
                for v in ([0, 3, 7, 10], [0, 1, 0, 1])
            )
            options = {"magnitude_bin": core.signed_bin(level, sign), "num_magnitude_bins": 11, "shape": x.shape()}
            return tuple(one(x, **options) for one in suite)

        return {
            one.name: [np.array(out.at(i)) for i in range(4)] for one, out in zip(suite, graph().run(), strict=True)
        }

    got, want = results("feedline"), results("nvidia.dali")
    assert list(got) == list(want)
    for name in want:
        assert_same(got[name], want[name], atol=1)


@pytest.mark.dali
@pytest.mark.parametrize("name", ["image_net", "reduced_image_net", "reduced_cifar10", "svhn"])
def test_the_policies_are_dalis(name):
    from nvidia.dali.auto_aug import auto_augment as dali

    def steps(module):
        policy = getattr(module, f"get_{name}_policy")()
        return [
            [(op.name, op.mag_range, op.randomly_negate, *rest) for op, *rest in own] for own in policy.sub_policies
        ]

    assert steps(auto_augment) == steps(dali)


def marking(name, code, **settings):
    """Appends its code and its parameter to a sample."""
    return augmentation(
        lambda x, p: fn.cat(x, fn.stack(np.float32(code), p)), name=name, mag_range=(10, 30), **settings
    )


MARKS = [marking("a", 1), marking("b", 2, randomly_negate=True)]


def shares(scheme):
    (marks,) = outputs_of("cpu", scheme(fn.zeros(shape=[0], dtype=types.FLOAT)), 8000)
    return {key: count / 8000 for key, count in collections.Counter(tuple(one.tolist()) for one in marks).items()}


@pytest.mark.parametrize("seed", [None, 5])
def test_rand_augment_chooses_each_step_and_sign_on_its_own(seed):
    step = {(1, 20): 0.5, (2, 20): 0.25, (2, -20): 0.25}
    want = {one + other: step[one] * step[other] for one in step for other in step}
    assert shares(lambda x: rand_augment.apply_rand_augment(MARKS, x, 2, 1, 3, seed)) == pytest.approx(want, abs=0.015)


def test_trivial_augment_chooses_the_magnitude_too():
    want = {(1, m): 1 / 6 for m in (10, 20, 30)} | {(2, s * m): 1 / 12 for m in (10, 20, 30) for s in (1, -1)}
    assert shares(lambda x: trivial_augment.apply_trivial_augment(MARKS, x, 3, 1)) == pytest.approx(want, abs=0.015)


def test_auto_augment_follows_its_policy():
    a, b = MARKS
    policy = Policy("own", 3, [[(a, 0.2, 0), (b, 1, 2)], [(a, 0.5, 1)]])
    want = {(1, 10, 2, 30): 0.05, (1, 10, 2, -30): 0.05, (2, 30): 0.2, (2, -30): 0.2, (1, 20): 0.25, (): 0.25}
    assert shares(lambda x: auto_augment.apply_auto_augment(policy, x)) == pytest.approx(want, abs=0.015)


SCHEMES = {
    "rand": lambda x: rand_augment.rand_augment(x, 2, 15, shape=x.shape()),
    "trivial": lambda x: trivial_augment.trivial_augment_wide(x, fill_value=None),
    "auto": lambda x: auto_augment.auto_augment(x, "reduced_cifar10", max_translate_abs=9),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_sample_is_augmented_alike_in_any_batch_and_on_any_device(device, scheme):
    images = IMAGES * 12
    got = compute(device, SCHEMES[scheme], images, layout="HWC")
    assert sum(not np.array_equal(*pair) for pair in zip(got, images, strict=True)) > 24
    # A level that is rounded the other way can grow in the second step.
    for one, other in zip(got, compute("cpu", SCHEMES[scheme], images[:29], layout="HWC"), strict=False):
        assert np.abs(one.astype(int) - other).mean() <= (0 if device == "cpu" else 0.1)


EVERY = [*rand_augment.get_rand_augment_suite(True), augmentations.invert, augmentations.solarize_add]
FUSED = SCHEMES | {
    "every": lambda x: trivial_augment.apply_trivial_augment(EVERY, x, shape=(40, 33)),
    "nearest": lambda x: rand_augment.rand_augment(x, 1, 20, fill_value=7, interp_type=types.INTERP_NN),
}


@pytest.mark.parametrize("scheme", FUSED)
def test_fusing_the_rounds_changes_no_byte(device, scheme, monkeypatch):
    def graph(x):
        return FUSED[scheme](fn.color_space_conversion(x, image_type=types.RGB, output_type=types.BGR))

    images = [*IMAGES, *noise([(1, 9, 3), (11, 1, 3), (2, 2, 3), (0, 4, 3), (30, 41, 3)])] * 16
    with mock.patch.object(Augment, "plan", side_effect=Augment.plan, autospec=True) as plan:
        fused = compute(device, graph, images, layout="HWC", prefetch_queue_depth=1)
    assert plan.called
    monkeypatch.setattr(program, "fuse_switches", lambda operators, *_: operators)
    assert_same(fused, compute(device, graph, images, layout="HWC", prefetch_queue_depth=1))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (lambda x: rand_augment.rand_augment(x, 2, 31), "'m' must be an integer from 0 to 30"),
        (lambda x: rand_augment.rand_augment(x, 2, 3, excluded=["colour"]), "Did you mean 'color'"),
        (lambda x: rand_augment.rand_augment(x, 2, 3, max_translate_rel=0.2), "needs the images' 'shape'"),
        (lambda x: rand_augment.apply_rand_augment(MARKS, x, 1, 1, fil_value=3), "takes the argument 'fil_value'"),
        (lambda x: auto_augment.auto_augment(x, "imagenet"), "Did you mean 'image_net'"),
        (lambda x: augmentations.translate_x(x, magnitude_bin=1, num_magnitude_bins=3), "translate_x.*'shape'"),
        (lambda x: Policy("own", 3, [[(MARKS[0], 0.5, 3)]]), "the bin of a' must be an integer from 0 to 2"),
    ],
)
def test_a_mistaken_scheme_is_refused(scheme, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        scheme(fn.zeros(shape=[4, 4, 3]))


def mixed(device, mix, images, layout, **options):
    labels = list(np.arange(len(images), dtype=np.int32)[:, None])
    got, weights = compute(
        device, lambda x, y: mix(x, y, num_classes=len(images), **options), images, labels, layout=layout
    )
    weights = np.array(weights)
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-6)
    assert got[0].dtype == images[0].dtype and (np.count_nonzero(weights, axis=1) <= 2).all()
    return np.array(got), weights


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_mixup_blends_images_as_it_does_labels(device, dtype):
    images = noise([(9, 8, 3)] * 400, dtype)
    got, weights = mixed(device, mixing.mixup, images, "HWC", alpha=0.4)
    np.testing.assert_allclose(got, np.tensordot(weights, np.array(images, np.float32), 1), atol=0.501)
    assert weights.diagonal().var() == pytest.approx(1 / (4 * 1.8), rel=0.1)


@pytest.mark.parametrize(
    ("layout", "shape", "dtype"), [("HWC", (20, 31, 3), np.uint8), ("CHW", (3, 20, 31), np.float16)]
)
def test_cutmix_weighs_labels_by_the_pixels_of_one_box(device, layout, shape, dtype):
    got, weights = mixed(device, mixing.cutmix, [np.full(shape, row, dtype) for row in range(200)], layout)
    for row, image in enumerate(got.take(0, axis=1 + layout.index("C")).astype(int)):
        np.testing.assert_allclose(np.bincount(image.ravel(), minlength=200) / image.size, weights[row], atol=1e-6)
        foreign = image != row
        np.testing.assert_array_equal(foreign, np.outer(foreign.any(axis=1), foreign.any(axis=0)))
    # A box of side s, cut off at the edges, covers (s - s * s / 4) ** 2 on average, and s * s is uniform.
    assert 1 - weights.diagonal().mean() == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.04)
