"""Colours, blur, erasing and the policies beside torchvision's."""

import itertools

import numpy as np
import pytest

from feedline import transforms
from tests.client.transforms.references import (
    as_array,
    as_input,
    assert_distributed_alike,
    assert_near,
    distances,
    pictures,
    results_of,
    torchvision,
)
from tests.support import apply, assert_same, noise

pytestmark = pytest.mark.torchvision

IMAGES = [*pictures([(37, 50), (61, 23), (20, 20), (33, 41)]), *noise([(40, 45, 3)])]
FORMS = ["pil", "tensor", "float"]


def in_form(form):
    """The images, torchvision's backend for them, and the size of a level."""
    if form == "float":
        return [image / np.float32(255) for image in IMAGES], "tensor", 1 / 255
    return IMAGES, form, 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("change", "amount"),
    [*itertools.product(["brightness", "contrast", "saturation"], [0.37, 1.71]), ("hue", -0.43), ("hue", 0.07)],
)
def test_each_change_of_color_jitter(device, form, change, amount):
    (images, backend, level), options = in_form(form), {change: (amount, amount)}
    got = apply(device, lambda x: transforms.color_jitter(x, **options, backend=backend), images)
    want = results_of(torchvision("v2").ColorJitter(**options), images, backend)
    # Where a hue lies exactly on one of Pillow's 255 steps, Pillow may take the step below.
    most = 0.01 if form == "float" else 7 if (form, change) == ("pil", "hue") else 1
    assert_near(got, want, mean=0.05 * level, most=most * level)


def test_color_jitter_takes_every_order_equally_often(device):
    functional, (image,) = torchvision("v2").functional, noise([(9, 11, 3)])
    amounts = {"brightness": 1.6, "contrast": 0.5, "saturation": 1.9, "hue": 0.2}
    candidates = []
    for order in itertools.permutations(amounts):
        result = as_input(image, "pil")
        for change in order:
            result = getattr(functional, f"adjust_{change}")(result, amounts[change])
        candidates.append(as_array(result))
    options = {change: (amount, amount) for change, amount in amounts.items()}
    ours = apply(device, lambda x: transforms.color_jitter(x, **options), [image] * 240)
    theirs = results_of(torchvision("v1").ColorJitter(**options), [image] * 1000)
    assert_same_choices(ours, theirs, candidates, mean=0.3)


def assert_same_choices(ours, theirs, candidates, mean):
    """Each of ours is near a candidate, every candidate that torchvision often gives occurs, and as often."""
    table = np.float32(candidates).reshape(len(candidates), -1)

    def nearest(images):
        gaps = np.array([np.abs(table - image.ravel()).mean(axis=1) for image in images])
        return gaps.argmin(axis=1), gaps.min(axis=1)

    (chosen, gaps), (expected, _) = nearest(ours), nearest(theirs)
    assert gaps.max() <= mean
    assert set(np.flatnonzero(np.bincount(expected) / len(theirs) * len(ours) > 6)) <= set(chosen)
    assert_distributed_alike(chosen, expected)


def test_color_jitter_draws_alike():
    images, options = noise([(3, 3, 3)]) * 1500, {"brightness": 1.2, "contrast": 0.4, "saturation": 0.7, "hue": 0.15}
    ours = apply("cpu", lambda x: transforms.color_jitter(x, **options), images)
    assert_distributed_alike(ours, results_of(torchvision("v1").ColorJitter(**options), images))


@pytest.mark.parametrize("form", FORMS)
def test_gray(device, form):
    images, backend, level = in_form(form)
    got = apply(device, lambda x: transforms.random_grayscale(x, 1, backend=backend), images)
    want = results_of(torchvision("v2").RandomGrayscale(1), images, backend)
    assert_near(got, want, mean=0.01 * level, most=level * (form != "pil"))


def test_channels_may_come_first():
    def jitter(x):
        return transforms.color_jitter(x, 0.5, 0.5, 0.5, 0.2)

    got = apply("cpu", jitter, [image.transpose(2, 0, 1).copy() for image in IMAGES], layout="CHW")
    assert_same([image.transpose(1, 2, 0) for image in got], apply("cpu", jitter, IMAGES))


@pytest.mark.parametrize(
    ("function", "step", "options"),
    [
        ("random_grayscale", "RandomGrayscale", {}),
        ("random_grayscale", "RandomGrayscale", {"p": 0}),
        ("gaussian_blur", "GaussianBlur", {"kernel_size": 5}),
    ],
)
def test_chances_and_sigmas_are_drawn_alike(function, step, options):
    images = noise([(4, 4, 3)]) * 1000
    ours = apply("cpu", lambda x: getattr(transforms, function)(x, **options), images)
    assert_distributed_alike(ours, results_of(getattr(torchvision("v1"), step)(**options), images))


def test_gaussian_blur(device):
    got = apply(device, lambda x: transforms.gaussian_blur(x, (3, 9), 1.7), IMAGES)
    assert_near(got, results_of(torchvision("v1").GaussianBlur((3, 9), 1.7), IMAGES), mean=0.01, most=1)


@pytest.mark.parametrize("options", [{}, {"p": 0.9, "scale": (0.5, 1), "ratio": (0.2, 0.9), "value": (1, 2, 3)}])
def test_random_erasing_draws_alike(options):
    def boxes(images):
        erased = np.array(images)[..., 0] != 9
        rows, columns = erased.any(axis=2), erased.any(axis=1)
        sides = [rows.argmax(axis=1), columns.argmax(axis=1), rows.sum(axis=1), columns.sum(axis=1)]
        return np.column_stack([*sides, erased.sum(axis=(1, 2)), np.min(images, axis=(1, 2))])

    images = [np.full((18, 27, 3), 9, np.uint8)] * 2000
    ours = apply("cpu", lambda x: transforms.random_erasing(x, **options), images)
    assert_distributed_alike(
        boxes(ours), boxes(results_of(torchvision("v1").RandomErasing(**options), images, "tensor"))
    )


def test_erasing_with_noise_fills_the_same_box_and_nothing_else(device):
    images = [np.full((3, 20, 30), 9, np.float32)] * 40
    blank, noisy = (
        np.array(apply(device, lambda x, value=value: transforms.random_erasing(x, value=value), images, layout="CHW"))
        for value in (0, "random")
    )
    np.testing.assert_array_equal(noisy != 9, blank == 0)
    assert_distributed_alike(noisy[blank == 0], np.random.default_rng(0).normal(size=10_000))


def outcomes(step, image, backend, bins, fill):
    """All that one operation of a v1 policy can make of an image, at these magnitudes."""
    apply_one = pytest.importorskip("torchvision.transforms.autoaugment")._apply_op
    sides = [image.shape[:2]] * (type(step).__name__ == "RandAugment")
    for name, (magnitudes, signed) in step._augmentation_space(step.num_magnitude_bins, *sides).items():
        for magnitude in magnitudes[bins].tolist() if magnitudes.ndim else [0]:
            for sign in (1, -1)[: 1 + signed]:
                yield as_array(apply_one(as_input(image, backend), name, sign * magnitude, step.interpolation, fill))


@pytest.mark.parametrize(
    ("backend", "interpolation", "fill"),
    [
        ("pil", "nearest", None),
        ("pil", "bilinear", [10, 120, 250]),
        ("pil", "bicubic", None),
        ("tensor", "nearest", [10, 120, 250]),
        ("tensor", "bilinear", None),
        ("tensor", "bilinear", [10, 120, 250]),
    ],
)
def test_each_operation_of_rand_augment(device, backend, interpolation, fill):
    v1, image = torchvision("v1"), pictures([(27, 34)])[0] // 4 * 3 + 20
    options = {"num_ops": 1, "magnitude": 11, "interpolation": v1.InterpolationMode(interpolation), "fill": fill}
    ours = apply(device, lambda x: transforms.rand_augment(x, **options, backend=backend), [image] * 200)
    theirs = results_of(torchvision("v2").RandAugment(**options), [image] * 400, backend)
    assert_same_choices(ours, theirs, list(outcomes(v1.RandAugment(**options), image, backend, [11], fill)), mean=0.15)


def test_rand_augment_draws_each_operation_anew():
    images = pictures([(20, 24)]) * 1500
    ours = apply("cpu", transforms.rand_augment, images)
    theirs = results_of(torchvision("v1").RandAugment(), images)
    assert_distributed_alike(*(np.mean(distances(each, images), axis=(1, 2)).round() for each in (ours, theirs)))


def test_trivial_augment_wide():
    step, image = torchvision("v1").TrivialAugmentWide(8), pictures([(35, 41)])[0] // 4 * 3 + 20
    ours = apply("cpu", lambda x: transforms.trivial_augment_wide(x, 8), [image] * 1000)
    candidates = list(outcomes(step, image, "pil", slice(None), None))
    assert_same_choices(ours, results_of(step, [image] * 1000), candidates, mean=0.5)
