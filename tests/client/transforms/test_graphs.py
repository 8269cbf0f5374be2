"""What holds without torchvision: Pillow's pixels, fusion, agreement between devices, and refusals."""

import functools
import io

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import ArgumentError, DataError, fn, transforms
from feedline_server.engine import local
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program
from tests.client.transforms.references import pictures
from tests.support import apply, assert_same, compute, noise, source

(PICTURE,) = pictures([(37, 50)])
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def odd_files():
    colour, turned = Image.fromarray(PICTURE), Image.Exif()
    turned[0x0112] = 6
    deep = PICTURE[..., 0].astype(np.uint16) * 2
    jpeg = saved(colour, "JPEG")
    return [
        *(saved(colour.convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")),
        *(saved(colour.convert(mode), "PNG") for mode in ("1", "L", "P")),
        *(saved(Image.fromarray(np.dstack([part, PICTURE[::-1, :, 1]])), "PNG") for part in (PICTURE, PICTURE[..., 0])),
        *(saved(colour, kind, exif=turned) for kind in ("JPEG", "PNG", "WEBP", "TIFF")),
        *(saved(Image.fromarray(deep), kind) for kind in ("PNG", "TIFF", "PPM")),
        saved(colour, "JPEG", progressive=True, exif=turned),
        saved(colour.convert("P"), "PNG", transparency=3),
        saved(colour.convert("P"), "BMP"),
        saved(Image.fromarray(deep / np.float32(1.5)), "TIFF"),
        saved(colour.convert("L"), "TIFF", save_all=True, append_images=[colour.convert("L")]),
        jpeg[:-300] + jpeg[-2:],  # Pillow fills in the blocks that this lacks
    ]


def as_samples(files):
    return [np.frombuffer(file, np.uint8) for file in files]


def test_decode_gives_what_pillow_does(device):
    files = odd_files()
    want = [np.asarray(Image.open(io.BytesIO(file)).convert("RGB")) for file in files]
    assert_same(compute(device, transforms.decode, as_samples(files)), want)


@pytest.mark.parametrize("file", [b"no picture", saved(Image.fromarray(PICTURE), "JPEG")[:-300]], ids=["text", "cut"])
def test_what_pillow_refuses_is_a_bad_sample(device, file):
    with pytest.raises(DataError, match=r"sample 0 .* Replace or remove"):
        compute(device, transforms.decode, as_samples([file]))


def finished(images):
    return transforms.normalize(transforms.to_tensor(transforms.random_horizontal_flip(images)), MEAN, STD)


# Each with the kernels that it takes after the decoder's.
RECIPES = {
    "training": (lambda x: finished(transforms.random_resized_crop(x, 24)), 1),
    "bicubic": (lambda x: finished(transforms.random_resized_crop(x, 24, interpolation="bicubic")), 2),
    "evaluation": (lambda x: finished(transforms.center_crop(transforms.resize(x, 20), 24)), 1),
    "padded": (lambda x: finished(transforms.random_crop(x, 32, padding=4, fill=(1, 2, 3))), 1),
    "crop": (lambda x: transforms.random_crop(x, 20), 0),
}


@pytest.mark.parametrize("name", RECIPES)
def test_recipes_fuse_and_that_changes_no_byte(name, monkeypatch):
    recipe, kernels = RECIPES[name]
    pipeline = feedline.Pipeline(1, seed=0)
    pipeline.set_outputs(recipe(transforms.decode(fn.readers.file(file_root=".")[0])))
    program = Program(CheckedGraph(pipeline.to_dict()), on_gpu=True)
    decoder, *others = (op for op in program.operators if op not in program.in_host_stage)
    assert len(others) == kernels
    assert ("crop" in decoder.node.label) == (name in ("training", "bicubic", "crop"))

    run = functools.partial(compute, "cpu", lambda x: recipe(transforms.decode(x)), as_samples(odd_files()))
    fused = run()
    monkeypatch.setattr(local, "Program", functools.partial(Program, fuse=False))
    assert_same(fused, run())


def test_a_service_gives_the_bytes_that_this_process_does(client, data_root):
    @feedline.pipeline_def(batch_size=8, seed=3)
    def graph():
        files, _ = fn.readers.file(file_root=data_root / "train")
        return transforms.random_erasing(RECIPES["training"][0](transforms.decode(files)))

    client.register("torchvision", graph())
    with client.loader("torchvision") as loader:
        np.testing.assert_array_equal(next(iter(loader))[0], graph().run()[0].as_array())


def test_a_picture_with_another_reader_is_decoded_in_full():
    def graph(files):
        return transforms.random_crop(whole := fn.decoders.image(files), 9), whole

    windows, wholes = compute("cpu", graph, as_samples([saved(Image.fromarray(PICTURE), "PNG")]))
    assert windows[0].shape == (9, 9, 3)
    assert_same(wholes, [PICTURE])


def test_conversions(device):
    def graph(x):
        tensor = transforms.to_tensor(x)
        return tensor, transforms.normalize(transforms.normalize(tensor, MEAN, STD), 1, 2), transforms.pil_to_tensor(x)

    tensors, twice, unscaled = compute(device, graph, [PICTURE], layout="HWC")
    assert_same(unscaled, [PICTURE.transpose(2, 0, 1)])
    assert_same(tensors, [unscaled[0] / np.float32(255)], atol=1e-7)
    assert_same(twice, [np.float32(((PICTURE / 255 - MEAN) / STD - 1) / 2).transpose(2, 0, 1)], atol=1e-6)


@pytest.mark.parametrize("backend", ["pil", "tensor"])
def test_a_gpu_gives_the_cpus_bytes(device, backend):
    def graph(x):
        x = transforms.random_grayscale(
            transforms.color_jitter(x, 0.4, 0.4, 0.4, 0.3, backend=backend), backend=backend
        )
        x = transforms.rand_augment(x, interpolation="bicubic" if backend == "pil" else "bilinear", backend=backend)
        return transforms.trivial_augment_wide(x, fill=7, backend=backend)

    images = [*pictures([(19, 23), (31, 12)] * 14), *noise([(1, 1, 3), (2, 9, 3), (0, 4, 3)] * 4)]
    assert_same(apply(device, graph, images), apply("cpu", graph, images, num_threads=1))


def test_a_draw_group_treats_an_image_and_its_mask_alike():
    def graph(*inputs):
        crops = (transforms.random_crop(x, 9, padding=2, draw_group="crop") for x in inputs)
        return tuple(transforms.random_vertical_flip(x, draw_group="flip") for x in crops)

    images, masks = compute("cpu", graph, [PICTURE] * 8, [PICTURE[..., :1].copy()] * 8)
    assert_same(masks, [image[..., :1] for image in images])
    assert len({mask.tobytes() for mask in masks}) == 8


def test_steps_work_in_a_branch():
    @feedline.pipeline_def(batch_size=12, seed=0, enable_conditionals=True)
    def graph():
        coin, images = fn.random.coin_flip(), transforms.to_tensor(source([PICTURE] * 12, "HWC"))
        if coin:
            images = transforms.resize(transforms.normalize(images, 2, 1), (5, 6), "bicubic")
        return coin, images

    found = {(int(coin), image.shape, image.max() < 0) for coin, image in zip(*graph().run(), strict=True)}
    assert found == {(0, (3, 37, 50), False), (1, (3, 5, 6), True)}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: transforms.resize(x, 20, max_size=20), r"test_graphs.py:\d+\): 'max_size' must be .* 21 or more"),
        (lambda x: transforms.resize(x, (2, 3), max_size=9), "both a height and a width"),
        (lambda x: transforms.resize(x, None), "'max_size' is required"),
        (lambda x: transforms.resize(x, 9, "box"), "must be one of 'nearest'"),
        (lambda x: transforms.resize(x, 9, "bicubic", antialias=False), "needs antialias=True"),
        (lambda x: transforms.center_crop(x, (1, 2, 3)), "must have 1 or 2 values"),
        (lambda x: transforms.random_crop(x, 9, 1, fill=(1, 2)), "'fill' has 2 values for 3 channels"),
        (lambda x: transforms.random_resized_crop(x, 9, ratio=(0, 1)), "'ratio' must be above 0"),
        (lambda x: transforms.random_resized_crop(x, 9, scale=(1, 0.5)), "a lower and then an upper end"),
        (lambda x: transforms.random_vertical_flip(x, 2), "'p' must be .* from 0 to 1"),
        (lambda x: transforms.color_jitter(x, hue=0.6), "'hue' must be .* from 0 to 0.5"),
        (lambda x: transforms.color_jitter(x[:, :, :2], 1), "has 2 channels, and needs 3"),
        (lambda x: transforms.gaussian_blur(x, 4), "must be odd"),
        (lambda x: transforms.random_erasing(x, value="random"), "uint8"),
        (lambda x: transforms.rand_augment(x, magnitude=31), "from 0 to 30"),
        (lambda x: transforms.rand_augment(transforms.to_tensor(x)), "float32"),
        (lambda x: transforms.normalize(x, MEAN, STD), "Call to_tensor first"),
        (lambda x: transforms.to_dtype(transforms.to_tensor(x), "uint8"), "not from float32 to uint8"),
        (lambda x: transforms.center_crop(x[0], 3), "needs images"),
    ],
)
def test_bad_arguments(step, message):
    pipeline = feedline.Pipeline(1, seed=0)
    with pytest.raises(ArgumentError, match=message):
        pipeline.set_outputs(step(transforms.decode(fn.readers.file(file_root=".")[0])))
        CheckedGraph(pipeline.to_dict())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: transforms.random_crop(x, 6, padding=1), "a 6x6 window does not fit a 3x42 image"),
        (lambda x: transforms.resize(x, 8, max_size=20), "a 1x40 image would have no pixels left"),
    ],
)
def test_an_image_that_does_not_suit_is_named(step, message):
    with pytest.raises(DataError, match=f"sample 1 .*{message}"):
        apply("cpu", step, noise([(9, 9, 3), (1, 40, 3)]))
