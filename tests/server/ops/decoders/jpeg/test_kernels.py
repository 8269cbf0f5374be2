"""The GPU's decoder, on the emulation and on hardware. Every pixel must be Pillow's."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import fn, types
from feedline_server.ops.decoders import on_gpu
from feedline_server.ops.decoders.jpeg.layout import SPAN_BYTES, SPANS_A_TILE
from feedline_server.ops.decoders.jpeg.verdicts import COMPLETE, IRREGULAR, UNSETTLED
from feedline_server.recipe import PHOTOS
from tests.emulation import emulated_gpu
from tests.server.ops.decoders.image_files import SAMPLINGS, pillow, saved
from tests.server.ops.decoders.jpeg.writer import FULL, GRAY, QUARTER, exif, with_segments, write_jpeg
from tests.support import DATA, apply, assert_same

FIELD = DATA / "field-inputs" / "images"
TILE_BYTES = SPAN_BYTES * SPANS_A_TILE


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """Gives a function that decodes files, and notes in `verdicts` what the kernels first said of theirs."""
    review = on_gpu.GpuDecoding.review

    def decode(files, operator=fn.decoders.image, **options):
        def noting(decoding):
            if decode.verdicts is None:
                decode.verdicts = decoding._verdicts.tolist()
            return review(decoding)

        decode.verdicts = None
        monkeypatch.setattr(on_gpu.GpuDecoding, "review", noting)
        return apply(request.param, lambda x: operator(x, **options), files, layout=None, prefetch_queue_depth=1)

    if request.param == "gpu":
        yield decode
        return
    with emulated_gpu():
        yield decode


def assert_kernels_decode(gpu, files):
    assert_same(gpu(files), [pillow(file) for file in files])
    assert gpu.verdicts == [COMPLETE] * len(files)


def on_cpu(files, operator=fn.decoders.image, **options):
    return apply("cpu", lambda x: operator(x, **options), files, layout=None)


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
def test_sizes_around_the_edges_of_blocks_and_patches(gpu, sampling):
    sizes = [(1, 1), (2, 3), (3, 4), (4, 5), (9, 2), (16, 16), (17, 33), (64, 128), (65, 129), (70, 140)]
    assert_kernels_decode(gpu, [write_jpeg(*size, sampling, seed) for seed, size in enumerate(sizes)])


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
def test_a_crop_is_that_part_of_the_whole_in_every_orientation(gpu, sampling):
    file = write_jpeg(90, 150, sampling)
    files = [with_segments(file, exif(1 + number % 8)) for number in range(24)]
    options = {"operator": fn.decoders.image_random_crop, "random_area": [0.0001, 1.0]}
    # The same draws cut the same windows out of lossless copies of Pillow's pictures.
    copies = [io.BytesIO() for _ in files]
    for file, copy in zip(files, copies, strict=True):
        Image.fromarray(pillow(file)).save(copy, "BMP")
    assert_same(gpu(files, **options), on_cpu([copy.getvalue() for copy in copies], **options))
    assert gpu.verdicts == [COMPLETE] * len(files)


def test_photographs_at_every_kind_of_quality(gpu):
    photo = Image.open(PHOTOS / "astronaut.jpg").crop((0, 0, 301, 283))
    settings = itertools.product([1, 30, 90, 100], [0, 1, 2])
    assert_kernels_decode(gpu, [saved(photo, quality=q, subsampling=s, optimize=s != 1) for q, s in settings])


def test_restart_markers_at_any_interval_and_fill_bytes_before_them(gpu):
    cases = itertools.product([GRAY, QUARTER], [1, 2, 7, 40, 65535], [0, 3])
    files = [write_jpeg(50, 120, sampling, restart=interval, fill=fill) for sampling, interval, fill in cases]
    assert_kernels_decode(gpu, [*files, write_jpeg(200, 230, FULL, restart=1), write_jpeg(200, 230, FULL, restart=600)])


def test_a_restart_marker_after_the_last_interval(gpu):
    assert_kernels_decode(gpu, [write_jpeg(16, 48, QUARTER, restart=1)[:-2] + b"\xff\xd2\xff\xd9"])


def test_the_end_of_the_scan_at_every_place_around_the_end_of_a_tile(gpu):
    file = write_jpeg(120, 200, FULL)
    missing = TILE_BYTES - len(file) + file.index(b"\xff\xda") + 14
    assert missing > 10
    assert_kernels_decode(gpu, [file[:-2] + bytes(missing + shift) + file[-2:] for shift in range(-3, 8)])


def test_quantization_steps_of_16_bits(gpu):
    assert_kernels_decode(gpu, [write_jpeg(30, 30, QUARTER, density=0.02, steps=(200, 400))])


def test_whatever_follows_the_end_marker_is_ignored(gpu):
    file, other = write_jpeg(40, 40, QUARTER), (PHOTOS / "coffee.jpg").read_bytes()
    assert_kernels_decode(gpu, [file + other, file + bytes(12 * TILE_BYTES), file + b"\xff" * TILE_BYTES])


def never_in_step(height):
    """No block has an end code, so nothing shows a walk from a guess where one starts."""
    return write_jpeg(height, 256, GRAY, steps=(1, 2), blocks=lambda count: np.tile([0, *[3] * 63], (count, 1)))


def test_a_scan_that_does_not_fall_into_step_is_walked_in_order_or_left_to_the_cpu(gpu):
    files = [never_in_step(500), never_in_step(2400)]
    assert 3 * TILE_BYTES < len(files[0]) < 8 * TILE_BYTES
    assert_same(gpu(files), [pillow(file) for file in files])
    assert gpu.verdicts == [COMPLETE, UNSETTLED]


def test_files_that_the_kernels_doubt_get_pillows_pixels(gpu):
    good = write_jpeg(40, 40, QUARTER, restart=2)
    overflowing = write_jpeg(16, 16, GRAY, steps=(200, 256), blocks=lambda count: np.full((count, 64), 500))
    stray_bytes = good.replace(b"\xff\xd1", bytes(60) + b"\xff\xd1")
    long_fill = write_jpeg(100, 100, QUARTER, restart=1, fill=30)
    files = [good, overflowing, (FIELD / "missing_eoi.jpg").read_bytes(), good, stray_bytes, long_fill]
    assert_same(gpu(files), [pillow(file) for file in files])
    assert [verdict == COMPLETE for verdict in gpu.verdicts] == [True, False, False, True, False, False]
    assert gpu.verdicts[1] & IRREGULAR


def test_other_formats_share_a_batch_with_baseline_files(gpu):
    paths = sorted(FIELD.iterdir())
    files = [path.read_bytes() for path in paths]
    assert_same(gpu(files), on_cpu(files))
    others = {"cmyk.jpg", "ycck.jpg", "progressive.jpg", "rgb_coded.jpg"}
    assert len(gpu.verdicts) == sum(path.suffix.lower() == ".jpg" and path.name not in others for path in paths)


@pytest.mark.parametrize(
    ("output_type", "dtype"),
    [
        (types.GRAY, types.UINT8),
        (types.ANY_DATA, types.UINT8),
        *(pytest.param(kind, types.UINT8, marks=pytest.mark.slow) for kind in (types.BGR, types.YCbCr)),
        *(
            pytest.param(kind, dtype, marks=pytest.mark.slow)
            for kind, dtype in itertools.product([types.RGB, types.YCbCr], [types.UINT16, types.FLOAT])
        ),
    ],
)
def test_colour_spaces_and_types_equal_the_cpus(gpu, output_type, dtype):
    files = [write_jpeg(60, 70, QUARTER), write_jpeg(9, 9, GRAY), (FIELD / "rgba.png").read_bytes()]
    assert_same(gpu(files, output_type=output_type, dtype=dtype), on_cpu(files, output_type=output_type, dtype=dtype))
    assert gpu.verdicts == [COMPLETE] * 2


def damaged_files():
    plain, restarting = write_jpeg(64, 64, QUARTER), write_jpeg(64, 64, QUARTER, restart=2)
    second, third = (restarting.index(marker) for marker in (b"\xff\xd1", b"\xff\xd2"))
    too_long = [*[0] * 60, 1, 0, 0, 0, 0, 1]
    return {
        "cut": plain[:-500],
        "cut, with an end marker": plain[:-500] + plain[-2:],
        "a code that is in no table": plain[:-500] + b"\xff\0" * 8 + plain[-500:],
        "a value beyond its block": write_jpeg(64, 64, GRAY, blocks=lambda n: np.tile(too_long, (n, 1))),
        "a marker in the scan": plain[:-500] + b"\xff\xd3" + plain[-500:],
        "a lost interval": restarting[:second] + restarting[third:],
        "a lost restart marker": restarting.replace(b"\xff\xd1", b""),
        "a wrong restart marker": restarting.replace(b"\xff\xd1", b"\xff\xd2"),
    }


@pytest.mark.parametrize("damage", damaged_files())
def test_a_damaged_file_is_named_even_where_the_crop_would_miss_it(device, damage):
    files = [write_jpeg(8, 8, FULL), (FIELD / "rgba.png").read_bytes(), damaged_files()[damage]]
    with pytest.raises(feedline.DataError, match=r"image_random_crop .* sample 2 .*: the image cannot be decoded"):
        apply(device, lambda x: fn.decoders.image_random_crop(x, random_area=[0.001, 0.002]), files, layout=None)


def test_only_the_blocks_of_the_crop_take_memory(gpu, monkeypatch):
    layouts, lay_out = [], on_gpu.lay_out
    monkeypatch.setattr(on_gpu, "lay_out", lambda *arguments: layouts.append(lay_out(*arguments)) or layouts[-1])
    gpu([write_jpeg(160, 160, FULL)], fn.decoders.image_random_crop, random_area=[0.01], random_aspect_ratio=[1])
    assert 3 * 4 <= layouts[0].blocks <= 3 * 9  # of 1,200
