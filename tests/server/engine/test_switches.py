"""Which choices among augmentations become one operator, and that no byte shows it."""

import hashlib

import numpy as np
import pytest

import feedline
from feedline import fn, pipeline_def, types
from feedline.auto_aug import augmentations, auto_augment, rand_augment, trivial_augment
from feedline.auto_aug.core import augmentation, select, signed_bin
from feedline_server.engine.compile import program
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.support import assert_same, compute, noise, run_on, source

IMAGES = [image // 2 + 9 for image in noise([(20, 31, 3), (17, 9, 3), (1, 12, 3)] * 20)]
LEVEL = {"magnitude_bin": 1, "num_magnitude_bins": 3}


def rgb(images):
    """It shows the graph that there are three channels, as a decoder does."""
    return fn.color_space_conversion(images, image_type=types.RGB, output_type=types.BGR)


def one_of(count):
    return fn.random.uniform(values=range(count), dtype=types.INT32)


@augmentation
def shrink(images, _):
    return images[1:, ::2]


@augmentation(mag_range=(0, 90))
def tint(images, degrees):
    return fn.hue(images, hue=degrees)


@augmentation
def sometimes(images, _):
    return fn.equalize(images) if fn.random.coin_flip() else images


def clamping(images, **_):
    return augmentations.rotate(images, fill_value=None, **LEVEL)


def among(*suite):
    return lambda x: select(suite, one_of(len(suite)), x, **LEVEL)


def in_a_branch(x):
    if fn.random.coin_flip():
        x = among(augmentations.rotate, augmentations.color)(x)
    return x


def with_another_source(x):
    other = fn.equalize(x)
    return among(augmentations.color, lambda *_, **__: other, augmentations.rotate)(x)


def with_a_value_that_leaves(x):
    """One branch's result is also part of another."""
    cases = [lambda: (augmentations.color(x, **LEVEL),) * 2, lambda: (augmentations.rotate(x, **LEVEL), x)]
    return fn.cat(*select(cases, one_of(2)))


SCHEMES = {
    "rand": (lambda x: rand_augment.rand_augment(x, 2, 9, shape=x.shape()), "Augment Augment"),
    "paper": (lambda x: rand_augment.rand_augment(x, 1, 9, monotonic_mag=False, shape=(9, 8)), "Augment"),
    "trivial": (trivial_augment.trivial_augment_wide, "Augment"),
    "auto": (auto_augment.auto_augment, "Augment Augment"),
}
MIXTURES = {
    "own first": (among(shrink, augmentations.rotate, tint), "Augment Regroup Regroup Subscript"),
    "own last": (among(tint, augmentations.identity, sometimes), "Augment Equalize Regroup Regroup"),
    "two borders": (among(augmentations.rotate, clamping, augmentations.shear_x), "Augment Regroup Regroup Rotate"),
    "none": (among(shrink, augmentations.identity), "Regroup Regroup Subscript"),
    "in a branch": (in_a_branch, "Augment Regroup Regroup"),
    "another source": (with_another_source, "Augment Equalize Regroup"),
    "two results": (with_a_value_that_leaves, "Augment Augment Cat"),
}


def pipeline_for(graph, images, layout="HWC"):
    @pipeline_def(batch_size=len(IMAGES), seed=3, enable_conditionals=True, prefetch_queue_depth=1)
    def define():
        return graph(images(layout))

    return define()


def results(device, graph, samples=IMAGES, layout="HWC"):
    def images(layout):
        return rgb(source(samples, layout) if device == "cpu" else source(samples, layout).gpu())

    return list(run_on(device, pipeline_for(graph, images, layout))[0])


@pytest.mark.parametrize("name", SCHEMES | MIXTURES)
def test_which_kernels_a_choice_takes(name):
    graph, kernels = (SCHEMES | MIXTURES)[name]
    pipeline = pipeline_for(graph, lambda _: fn.decoders.image(fn.readers.file(file_root=".")[0]))
    compiled = program.Program(CheckedGraph(pipeline.to_dict()), on_gpu=True)
    _, *steps = (type(op).__name__ for op in compiled.operators if op not in compiled.in_host_stage)
    assert sorted(steps) == kernels.split()


# From a server that ran each branch by itself. A GPU's warps round a few levels differently.
DIGESTS = {"cpu": "b1232e1b081331c6", "emulated": "6986a63676c5b745"}


def test_the_schemes_give_the_samples_that_they_always_gave(device):
    samples = [sample for graph, _ in SCHEMES.values() for sample in results(device, graph)]
    digest = hashlib.sha256(b"".join(sample.tobytes() for sample in samples)).hexdigest()[:16]
    assert digest == DIGESTS["cpu" if device == "cpu" else "emulated"]


@pytest.mark.many_kernels
@pytest.mark.parametrize("name", MIXTURES)
def test_other_branches_keep_their_results(device, name, monkeypatch):
    fused = results(device, MIXTURES[name][0])
    monkeypatch.setattr(program, "fuse_switches", lambda operators, *_: operators)
    assert_same(fused, results(device, MIXTURES[name][0]))


def test_each_frame_of_a_video_is_augmented_as_an_image_is(device):
    def graph(x):
        return trivial_augment.trivial_augment_wide(x, seed=5)

    videos = [np.stack([image, 200 - image]) for image in IMAGES]
    frames = [results(device, graph, [video[frame] for video in videos]) for frame in range(2)]
    assert_same(results(device, graph, videos, "FHWC"), list(map(np.stack, zip(*frames, strict=True))))


def test_a_bin_outside_the_table_is_blamed_only_on_a_sample_that_looks_it_up():
    def run(choices, bins):
        def graph(x, choice, level):
            suite = augmentations.identity, augmentations.color
            return select(suite, choice, rgb(x), magnitude_bin=signed_bin(level, choice), num_magnitude_bins=3)

        return compute("cpu", graph, [IMAGES[0]] * 3, *(list(np.int32(one)) for one in (choices, bins)), layout="HWC")

    _, last, also_last = run([0, 1, 1], [7, 2, -1])
    np.testing.assert_array_equal(last, also_last)
    with pytest.raises(feedline.DataError, match=r"subscript \(test_switches.*sample 2 .*index 3 is outside axis 0"):
        run([0, 1, 1], [7, 2, 3])
