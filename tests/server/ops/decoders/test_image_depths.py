"""Files of any depth and any number of bands give what they hold, or are refused with a way out."""

import io
import itertools
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import feedline
from feedline import fn, types
from feedline_server.ops.decoders.extensions import EXTENSIONS
from tests.server.ops.decoders.image_files import FIELD, chunk, decode, encode
from tests.server.ops.decoders.jpeg.writer import GRAY, QUARTER, exif, with_segments, write_jpeg
from tests.support import apply, assert_same

BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


def numbers(channels, dtype, white=None, size=(18, 35)):
    """Noise over the whole range."""
    random, shape = np.random.default_rng(channels), (*size, channels)
    if np.dtype(dtype).kind == "f":
        return random.normal(0, 300, shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, white or np.iinfo(dtype).max, shape, dtype, endpoint=True)


def tiff(pixels, **options):
    """`pixels` are HWC, unless the options make pages of them."""
    if options.get("planarconfig") == "separate":
        pixels = np.moveaxis(pixels, 2, 0)
    return pages((pixels.squeeze(), options), **{k: options.pop(k) for k in ("byteorder", "bigtiff") if k in options})


def pages(*parts, **options):
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer, **options) as writer:
        for pixels, more in parts:
            writer.write(pixels, **more)
    return buffer.getvalue()


def png(pixels, bits, colour_type, notes=b""):
    if bits < 8:
        rows = np.packbits(np.unpackbits(pixels, axis=2)[..., -bits:].reshape(len(pixels), -1), axis=1)
    else:
        rows = pixels.astype(f">u{bits // 8}")
    header = chunk(b"IHDR", struct.pack(">IIBB3x", pixels.shape[1], len(pixels), bits, colour_type))
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + notes + body + chunk(b"IEND", b"")


def pnm(kind, pixels, last, dtype=None, line_end="\n"):
    header = line_end.join([kind, "# a note", f"{pixels.shape[1]} {len(pixels)}", f"{last}", ""]).encode()
    return header + (pixels.astype(dtype).tobytes() if dtype else " ".join(map(str, pixels.ravel())).encode())


def with_palette(indices, palette, format, **options):
    buffer, image = io.BytesIO(), Image.fromarray(indices[..., 0])
    image.putpalette(palette.tobytes())
    image.save(buffer, format, **options)
    return buffer.getvalue()


def deep_files():
    """By name: the file, its numbers, and the number that is white."""
    found = {}

    def add(name, pixels, write, white=None):
        found[name] = write(pixels), pixels, white or (1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max)

    forms = [
        {},
        {"compression": "lzw", "predictor": True, "rowsperstrip": 5, "byteorder": ">"},
        {"compression": "zstd", "tile": (16, 16), "planarconfig": "separate", "bigtiff": True},
    ]
    for dtype, (number, form) in itertools.product(
        ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"], enumerate(forms)
    ):
        channels = (1, 5, 4)[number]
        add(f"TIFF {dtype} {number}", numbers(channels, dtype), lambda x, form=form: tiff(x, **(BANDS | form)))
    for dtype, extra in itertools.product(["u1", "u2", "f4"], [[0], [2], [0, 0]]):
        options = {"photometric": "rgb", "extrasamples": extra}
        add(f"TIFF RGB {dtype} {extra}", numbers(3 + len(extra), dtype), lambda x, more=options: tiff(x, **more))
    add("TIFF planar RGB", numbers(3, "u2"), lambda x: tiff(x, photometric="rgb", planarconfig="separate"))
    add("TIFF big-endian BigTIFF", numbers(3, "u1"), lambda x: tiff(x, bigtiff=True, byteorder=">"))
    add("TIFF 12 bits", numbers(1, "u2", 4095), lambda x: tiff(x, bitspersample=12), 4095)
    add("TIFF 4 bits", numbers(1, "u1", 15), lambda x: tiff(x, bitspersample=4), 15)
    add("TIFF fax", numbers(1, "u1", 1), lambda x: encode(x[..., 0] > 0, "TIFF", compression="group4"), 1)
    add("TIFF pages", numbers(6, "u2"), lambda x: tiff(np.moveaxis(x, 2, 0)))
    for channels in (2, 5, 13):
        add(f"TIFF of {channels} channels with a page a row", numbers(channels, "u2"), tiff)
    for channels, colour_type in {1: 0, 2: 4, 3: 2, 4: 6}.items():
        add(f"PNG 16 bits {channels}", numbers(channels, "u2"), lambda x, kind=colour_type: png(x, 16, kind))
    add("PNG with a clear colour", numbers(3, "u2"), lambda x: png(x, 16, 2, chunk(b"tRNS", bytes(6))))
    for bits in (1, 2, 4):
        add(f"PNG {bits} bits", numbers(1, "u1", 2**bits - 1), lambda x, bits=bits: png(x, bits, 0), 2**bits - 1)
    add("PPM", numbers(3, "u2"), lambda x: pnm("P6", x, 65535, ">u2"))
    add("PGM from Windows", numbers(1, "u2", 1023), lambda x: pnm("P5", x, 1023, ">u2", "\r\n"), 1023)
    add("PGM of 4 bits", numbers(1, "u1", 15), lambda x: pnm("P5", x, 15, "u1"), 15)
    add("PPM as text", numbers(3, "u2", 1000), lambda x: pnm("P3", x, 1000), 1000)
    add("PFM gray", numbers(1, "f4"), lambda x: pnm("Pf", x[::-1], 1.0, ">f4"))
    add("PFM colour", numbers(3, "f4"), lambda x: pnm("PF", x[::-1], -1.0, "<f4"))
    for channels, dtype, bits, form in [(1, "u2", 12, "j2k"), (3, "u2", 16, "jp2"), (1, "i2", 16, "jp2")]:
        white, options = 2 ** (bits - (dtype == "i2")) - 1, {"bitspersample": bits, "codecformat": form}
        pixels = numbers(channels, dtype, white)
        add(f"JPEG 2000 {dtype} {bits}", pixels, lambda x, more=options: imagecodecs.jpeg2k_encode(x, **more), white)
    add("JPEG 2000 of 6 bands", numbers(6, "u1"), lambda x: imagecodecs.jpeg2k_encode(x, planar=False))
    for channels, bits in [(3, 8), (2, 8), (1, 10), (4, 10), (3, 12)]:
        pixels, options = numbers(channels, "u1" if bits == 8 else "u2", 2**bits - 1), {"bitspersample": bits}
        write = lambda x, more=options: imagecodecs.avif_encode(x.squeeze(), 100, speed=10, **more)  # noqa: E731
        add(f"AVIF {channels} {bits}", pixels, write, 2**bits - 1)
    add("lossless JPEG", numbers(1, "u2"), lambda x: imagecodecs.jpeg8_encode(x, lossless=True, bitspersample=16))
    return found


@pytest.fixture(scope="module")
def deep():
    return deep_files()


def decode_all(files, device="cpu", operator=fn.decoders.image, **options):
    return apply(device, lambda x: operator(x, **options), files, layout=None)


def test_raw_gives_the_stored_numbers(deep):
    results = decode_all([file for file, _, _ in deep.values()], output_type=types.RAW, dtype=types.FLOAT64)
    for (name, (_, want, _)), got in zip(deep.items(), results, strict=True):
        assert np.array_equal(got, want), name


def test_any_data_gives_every_band_with_white_as_one_and_floats_as_they_are(deep):
    results = decode_all([file for file, _, _ in deep.values()], output_type=types.ANY_DATA, dtype=types.FLOAT)
    for (name, (_, want, white)), got in zip(deep.items(), results, strict=True):
        np.testing.assert_allclose(got, want.astype(float) / white, rtol=1e-7, err_msg=name)


@pytest.mark.parametrize("dtype", [types.UINT16, types.INT16, types.INT32, types.UINT32])
def test_any_data_in_the_files_own_type_changes_nothing(deep, dtype):
    own = np.dtype(types.to_numpy_type(dtype))
    same = [(file, want) for file, want, white in deep.values() if want.dtype == own and white == np.iinfo(own).max]
    files, wanted = zip(*same, strict=True)
    assert_same(decode_all(files, output_type=types.ANY_DATA, dtype=dtype), wanted)


@pytest.mark.parametrize("output_type", [types.RAW, types.ANY_DATA])
def test_windows_and_shapes_agree_with_the_whole(deep, output_type):
    files = [file for file, _, _ in deep.values()] + [with_palette(numbers(1, "u1"), numbers(768, "u1")[0, 0], "PNG")]
    options = {"output_type": output_type, "dtype": types.FLOAT64}
    wholes = decode_all(files, **options)
    shapes = decode_all(files, operator=fn.peek_image_shape, image_type=output_type)
    assert [tuple(shape) for shape in shapes] == [whole.shape for whole in wholes]
    crops = decode_all(files, operator=fn.decoders.image_crop, crop=(4, 5), crop_pos_x=1, crop_pos_y=0, **options)
    assert_same(crops, [whole[:4, -5:] for whole in wholes])
    slices = decode_all(files, operator=fn.decoders.image_slice, start=[3, 2], shape=[9, 7], **options)
    assert_same(slices, [whole[2:9, 3:12] for whole in wholes])
    for part, whole in zip(decode_all(files, operator=fn.decoders.image_random_crop, **options), wholes, strict=True):
        assert (np.lib.stride_tricks.sliding_window_view(whole, part.shape) == part).all(axis=(3, 4, 5)).any()


def test_a_cut_file_is_bad(deep):
    for name, (file, _, _) in deep.items():
        with pytest.raises(feedline.DataError, match=r"cannot be decoded|is damaged"):
            decode(file[: len(file) * 2 // 3], output_type=types.RAW, dtype=types.FLOAT64)
            pytest.fail(name)


def test_raw_is_unscaled_on_the_quick_paths_too(device):
    files = [write_jpeg(20, 30, QUARTER), write_jpeg(9, 9, GRAY), encode(numbers(4, "u1"), "PNG")]
    files += [(FIELD / "images" / name).read_bytes() for name in ("cmyk.jpg", "ycck.jpg")]
    wanted = [np.atleast_3d(Image.open(io.BytesIO(file))).astype(np.int32) for file in files]
    wanted.append(numbers(5, "i2").astype(np.int32))
    files.append(tiff(numbers(5, "i2"), **BANDS))
    assert_same(decode_all(files, device, output_type=types.RAW, dtype=types.INT32), wanted)


@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP", "TIFF"])
@pytest.mark.parametrize(
    "colours", [[[0] * 3, [255] * 3], numbers(3, "u1")[0, :13], numbers(3, "u1", size=(1, 256))[0]]
)
def test_a_palette_gives_its_indices_or_its_colours(format, colours):
    palette = np.uint8(colours)
    indices = numbers(1, "u1", len(palette) - 1)
    file = with_palette(indices, palette, format, optimize=False)
    assert_same([decode(file, output_type=types.RAW), decode(file)], [indices, palette[indices[..., 0]]])


@pytest.mark.slow
def test_int8_has_white_as_127(device):
    files = [write_jpeg(32, 32, QUARTER), encode(numbers(3, "u1"), "PNG")]
    got = apply(device, lambda x: fn.decoders.image(x, dtype=types.INT8), files, layout=None)
    assert_same(got, [np.rint(decode(file) * (127 / 255)).astype(np.int8) for file in files])
    with pytest.raises(feedline.ArgumentError, match="INT16"):
        decode(files[0], output_type=types.RAW, dtype=types.INT8)


def test_a_palette_of_more_than_256_colours():
    indices, palette = numbers(1, "u2"), numbers(3, "u2", size=(1, 65536))[0]
    file = tiff(indices, colormap=palette.T)
    assert_same([decode(file)], [(palette[indices[..., 0]] >> 8).astype(np.uint8)])
    assert_same([decode(file, output_type=types.RAW, dtype=types.UINT16)], [indices])


def test_where_zero_is_white_only_raw_says_so():
    for dtype, own in [("u1", types.UINT8), ("u2", types.UINT16)]:
        file = tiff(stored := numbers(1, dtype), photometric="miniswhite")
        got = [decode(file, output_type=kind, dtype=own) for kind in (types.RAW, types.GRAY, types.ANY_DATA)]
        assert_same(got, [stored, ~stored, ~stored])
    assert decode(b"P1 3 1 1 0 1", output_type=types.RAW).ravel().tolist() == [1, 0, 1]
    assert decode(b"P1 3 1 1 0 1", output_type=types.GRAY).ravel().tolist() == [0, 255, 0]


def test_colour_spaces_of_deep_files():
    colour, floats = numbers(5, "u2"), np.float32([[[-2, 0.5, 40], [7, 7, 7]]] * 2)
    file = tiff(colour, photometric="rgb", extrasamples=[0, 0])
    assert_same([decode(file, output_type=types.BGR, dtype=types.UINT16)], [colour[..., 2::-1]])
    assert_same([decode(file)], [(colour[..., :3] >> 8).astype(np.uint8)])
    gray = decode(tiff(floats, photometric="rgb"), output_type=types.GRAY, dtype=types.FLOAT)
    assert gray[0, :, 0] == pytest.approx([-2 * 0.299 + 0.5 * 0.587 + 40 * 0.114, 7], rel=1e-4)
    assert_same([decode(tiff(floats[..., :1]), dtype=types.FLOAT)], [floats[..., [0, 0, 0]]])
    shares = tiff(np.float16([[0, 0.2], [0.6, 1]]))
    assert decode(shares, output_type=types.GRAY).ravel().tolist() == [0, 51, 153, 255]
    assert decode(shares, output_type=types.YCbCr)[1, 1].tolist() == [235, 128, 128]
    with_alpha = tiff(colour[..., :2], extrasamples=[2], **BANDS)
    assert_same([decode(with_alpha, output_type=types.GRAY, dtype=types.UINT16)], [colour[..., :1]])


@pytest.mark.parametrize("options", [{"photometric": "separated"}, {"photometric": "rgb", "extrasamples": [1]}])
def test_inks_and_multiplied_alpha_mean_the_same_at_any_depth(options):
    stored = numbers(4, "u1") | np.uint8([0, 0, 0, 128])
    shallow, deep = tiff(stored, **options), tiff(stored * np.uint16(257), **options)
    want = np.asarray(Image.open(io.BytesIO(shallow)).convert("RGB"))
    assert_same([decode(shallow), decode(shallow, output_type=types.RAW)], [want, stored])
    assert np.abs(decode(deep, dtype=types.UINT16) / 257 - want).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_of_deep_files(orientation):
    stored, tag = numbers(1, "u2", 255), Image.Exif()
    tag[0x0112] = orientation
    want = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encode(stored[..., 0], "PNG", orientation)))))
    files = [
        tiff(stored, extratags=[(0x0112, 3, 1, orientation)]),
        png(stored, 16, 0, chunk(b"eXIf", tag.tobytes()[6:])),
        with_segments(imagecodecs.jpeg8_encode(stored, lossless=True, bitspersample=12), exif(orientation)),
        encode(stored[..., 0].astype(np.uint8), "AVIF", orientation, quality=100, speed=10),
    ]
    options = {"output_type": types.RAW, "dtype": types.UINT16}
    assert_same(decode_all(files, **options), [want[..., None]] * 4)
    assert_same(decode_all(files, adjust_orientation=False, **options), [stored] * 4)


def test_avif_gives_pillows_pixels_and_the_first_frame():
    first, second = numbers(3, "u1"), Image.fromarray(numbers(3, "u1")[::-1])
    files = [encode(first, "AVIF", speed=10, **more) for more in ({}, {"save_all": True, "append_images": [second]})]
    assert_same(decode_all(files), [np.asarray(Image.open(io.BytesIO(file))) for file in files])
    frames = np.stack([numbers(3, "u2", 1023), numbers(3, "u2", 500)])
    film = imagecodecs.avif_encode(frames, 100, speed=10, bitspersample=10)
    assert_same([decode(film, output_type=types.RAW, dtype=types.UINT16)], frames[:1])


def test_previews_and_masks_of_a_tiff_are_no_bands():
    full = numbers(3, "u1")
    file = pages(
        (full, {}), (full[::2, ::2], {}), (full[1:], {"subfiletype": 1}), (full[..., 0] > 9, {"subfiletype": 4})
    )
    assert_same([decode(file), decode(file, output_type=types.RAW)], [full, full])


@pytest.mark.parametrize(
    ("mode", "compression", "second_size"),
    [("RGB", "tiff_lzw", (35, 18)), ("RGB", "jpeg", (18, 35)), ("1", "group4", (35, 18)), ("L", "raw", (36, 18))],
)
def test_a_scanned_document_gives_its_first_page_as_colour(mode, compression, second_size):
    first, buffer = Image.fromarray(numbers(3, "u1")).convert(mode), io.BytesIO()
    first.save(buffer, "TIFF", compression=compression, save_all=True, append_images=[Image.new(mode, second_size)])
    np.testing.assert_array_equal(decode(buffer.getvalue()), np.asarray(Image.open(buffer).convert("RGB")))


def row(values, dtype):
    return tiff(np.array([values] * 2, dtype))


RAW = {"output_type": types.RAW}
REFUSED = [
    (row([0.5, 812], "f4"), {}, r"float32 values from 0.5 to 812.0, .* Pass dtype=types.FLOAT "),
    (row([0.5, -0.25], "f4"), {"dtype": types.UINT16}, "only 0 to 1 can be scaled to uint16"),
    (row([0.5, np.nan], "f4"), {"output_type": types.ANY_DATA}, "and NaN"),
    (row([1, 1e300], "f8"), {"dtype": types.FLOAT}, "Pass dtype=types.FLOAT64"),
    (row([-1000, 400], "i2"), {}, "from -1000 to 400, .* output_type=types.RAW and dtype=types.INT16"),
    (row([3, 70_000], "i4"), {"dtype": types.UINT16}, "would lose them. .*dtype=types.INT32"),
    (row([0, 20], "u2"), {}, "would make them all 0. Pass output_type=types.RAW"),
    (pnm("P5", np.uint16([[1024]]), 1023, ">u2"), {}, "only 0 to 1023"),
    (row([0, 256], "u2"), RAW, "uint8 does not hold them all exactly. Pass dtype=types.UINT16"),
    (row([-1, 5], "i2"), RAW | {"dtype": types.UINT16}, "Pass dtype=types.INT16"),
    (row([0, 2**31], "u4"), RAW | {"dtype": types.INT32}, "Pass dtype=types.UINT32"),
    (row([0, 2**24 + 1], "i4"), RAW | {"dtype": types.FLOAT}, "Pass dtype=types.INT32"),
    (row([0, 2**60 + 1], "i8"), RAW | {"dtype": types.FLOAT64}, "No dtype does"),
    (row([0, 0.5], "f4"), RAW | {"dtype": types.INT32}, r"Pass dtype=types.FLOAT\."),
    (row([1j, 2], "c8"), RAW, "cannot read this kind of image"),
    (tiff(numbers(5, "u1"), **BANDS), {}, "has 5 bands, .*ANY_DATA"),
    (tiff(numbers(2, "u1"), **BANDS), {"output_type": types.GRAY}, "has 2 bands"),
    (tiff(np.zeros((5, 9, 9), "u1")), {}, "has 5 pages, .*ANY_DATA"),
    (tiff(numbers(5, "u1")), {}, "has 5 bands, and does not say"),
    (tiff(numbers(17, "u1")), RAW, "17 channels last. Write it with planarconfig='contig'"),
    (pages((np.zeros((9, 8), "u1"), {}), (np.zeros((8, 9), "u1"), {})), RAW, "2 pages that differ"),
    (pages((numbers(3, "u1")[::2, ::2], {}), (numbers(3, "u1"), {})), {}, "2 pages that differ in size"),
    (tiff(np.zeros((5, 9, 9), "u1"), truncate=True), RAW, "only the first image has a page"),
    (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(40), {}, "cannot read this kind of image: HEIF"),
]


@pytest.mark.parametrize(("file", "options", "message"), REFUSED, ids=[message for _, _, message in REFUSED])
def test_what_cannot_be_given_as_asked_is_refused_whatever_the_window(file, options, message):
    with pytest.raises(feedline.DataError, match=message):
        decode_all([file], operator=fn.decoders.image_slice, start=[0, 0], shape=[1, 1], **options)


def test_raw_takes_any_type_that_holds_the_numbers():
    files = [row([0, 255], dtype) for dtype in ("u2", "i8", "f4")]
    assert_same(decode_all(files, **RAW), [np.uint8([[[0], [255]]] * 2)] * 3)
    gaps = np.float32([[np.nan, -np.inf], [-9999, 0.1]])[..., None]
    for kind in (types.RAW, types.ANY_DATA, types.GRAY):
        np.testing.assert_array_equal(decode(tiff(gaps), output_type=kind, dtype=types.FLOAT), gaps)


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"ImageWidth": 60_000, "ImageLength": 60_000}, "60000x60000, and the limit is 134,217,728 pixels"),
        ({"ImageWidth": 11_000, "ImageLength": 11_000}, "11000x11000, and the limit is .* in its 5 bands"),
        ({"TileWidth": 64_000, "TileLength": 64_000}, "tiles of more than"),
        ({"ImageLength": 500}, "tiles are missing"),
        ({"ImageWidth": (35, 35)}, "no possible size"),
    ],
)
def test_sizes_that_a_tiff_only_claims_are_refused_from_its_header(claims, message):
    buffer = io.BytesIO(tiff(numbers(5, "f4"), tile=(16, 16), metadata=None, **BANDS))
    with tifffile.TiffFile(buffer) as file:
        for name, value in claims.items():
            file.pages[0].tags[name].overwrite(value)
    with pytest.raises(feedline.DataError, match=message):
        decode(buffer.getvalue(), output_type=types.ANY_DATA, dtype=types.FLOAT)


def test_every_extension_that_pillow_knows_is_of_a_format_that_decodes():
    formats = {Image.registered_extensions().get(f".{extension}") for extension in EXTENSIONS} - {None}
    assert len(formats) >= 9
    for format in formats:
        assert decode(encode(numbers(3, "u1"), format)).shape == (18, 35, 3), format
