"""Data and pipelines that many tests use."""

import contextlib
import gc
from pathlib import Path

import numpy as np
from PIL import Image

import feedline
from feedline import fn, pipeline_def, types
from feedline_server.recipe import PHOTOS

ROOT = Path(__file__).parent.parent
DATA = Path(__file__).parent / "data"
MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]


def make_dataset(folder, count):
    """Cut pictures out of the demo's photographs, with one class for each photograph."""
    random = np.random.default_rng(0)
    photos = sorted(PHOTOS.glob("*.jpg"))
    for number in range(count):
        photo = photos[number % len(photos)]
        left, top, width, height = *random.integers(0, 100, 2), *random.integers(90, 200, 2)
        (folder / photo.stem).mkdir(parents=True, exist_ok=True)
        picture = Image.open(photo).crop((left, top, left + width, top + height))
        picture.save(folder / photo.stem / f"{number:03}.jpg", quality=90, subsampling=number % 3)


@pipeline_def(batch_size=8, seed=7, output_names=["images", "labels"])
def recipe(file_root="train", size=64, **reader):
    jpegs, labels = fn.readers.file(file_root=file_root, **({"random_shuffle": True} | reader))
    images = fn.decoders.image_random_crop(jpegs, device="mixed")
    images = fn.resize(images, size=[size, size])
    images = fn.crop_mirror_normalize(images, dtype=types.FLOAT16, mirror=fn.random.coin_flip(), mean=MEAN, std=STD)
    return images, labels


def run_on(device, pipeline):
    """One batch, after making sure that it was computed where the test says."""
    outputs = pipeline.run()
    assert (pipeline._run._engine._engine.gpu is not None) == (device != "cpu")
    return outputs


def outputs_of(device, results, batch_size, seed=0, **settings):
    """One batch of a node or a tuple of them."""
    results = results if isinstance(results, tuple) else (results,)
    pipeline = feedline.Pipeline(batch_size, seed=seed, **settings)
    pipeline.set_outputs(*(results if device == "cpu" else [fn.copy(result).gpu() for result in results]))
    return run_on(device, pipeline)


def source(samples, layout=""):
    return fn.external_source(lambda: samples, layout=layout)


def apply(device, graph, samples, layout="HWC", seed=0, **settings):
    """The samples that `graph` makes of these."""
    pipeline = feedline.Pipeline(len(samples), seed=seed, **settings)
    source = fn.external_source(lambda: samples, layout=layout)
    pipeline.set_outputs(graph(source if device == "cpu" else source.gpu()))
    return list(run_on(device, pipeline)[0])


def compute(device, graph, *inputs, layout="", **settings):
    """The samples that `graph` makes of these batches, or a tuple of such lists. `layout` is the first input's."""
    nodes = [source(samples, "" if place else layout) for place, samples in enumerate(inputs)]
    results = graph(*nodes)
    outputs = [list(output) for output in outputs_of(device, results, len(inputs[0]), **settings)]
    return tuple(outputs) if isinstance(results, tuple) else outputs[0]


def spread(random, shape, dtype):
    """Values from the whole range of an integer type, or floats of both signs."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.array(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    return np.array(random.random(shape) < 0.5 if dtype.kind == "b" else random.normal(0, 50, shape), dtype)


def noise(shapes, dtype=np.uint8, seed=0):
    random = np.random.default_rng(seed)
    return [(random.random(shape) * 255.9).astype(dtype) for shape in shapes]


@contextlib.contextmanager
def no_garbage_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def assert_same(got, want, atol=0, rtol=0):
    assert [(a.shape, a.dtype) for a in got] == [(a.shape, a.dtype) for a in want]
    for one, other in zip(got, want, strict=True):
        if atol or rtol:
            np.testing.assert_allclose(one.astype(np.float64), other.astype(np.float64), rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(one, other)


@pipeline_def(batch_size=4, output_names=["images", "labels"])
def whole_images(file_root="train"):
    jpegs, labels = fn.readers.file(file_root=file_root)
    return fn.decoders.image(jpegs), labels


def pipeline_of(output, batch_size):
    pipeline = feedline.Pipeline(batch_size, seed=0)
    pipeline.set_outputs(output)
    return pipeline
