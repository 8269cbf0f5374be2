"""The aspect ratios that a listing holds, against the shapes that the decoder gives."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import io
import json

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import fn
from feedline.errors import DataError
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.ops.readers.fetch.local_files import LocalFiles
from tests.harness.stores import no_cloud, store  # noqa: F401
from tests.server.data.formats.shard_files import write_tar
from tests.server.ops.readers import versions
from tests.server.ops.readers.formats import written

BY_RATIO = {"group_by": "aspect_ratio", "group_size": 2, "checksums": False}
HEAD = 1 << 14


def picture(kind, width=300, height=200, orientation=None, mode="RGB", **options):
    """Of noise, so that it is longer than a head."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)).convert(mode)
    if orientation:
        (exif := Image.Exif())[0x0112] = orientation
        options["exif"] = exif
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def with_exif_last(png):
    start = png.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(png[start : start + 4])
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


def listing_of(root, encoded, **decoding):
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.decoders.image(encoded, **decoding) if decoding else encoded)
    return list_dataset(CheckedGraph(pipeline.to_dict()), Roots([root]))[0]


def ratios(root, encoded, **decoding):
    return pytest.approx(listing_of(root, encoded, **decoding).columns["group_keys"].tolist())


def named(root, files):
    for number, file in enumerate(files):
        (root / str(number)).write_bytes(file)
    return fn.readers.file(files=[str(root / str(number)) for number in range(len(files))], **BY_RATIO)[0]


@pytest.mark.parametrize("upright", [True, False])
def test_every_format_is_measured_as_it_is_decoded(tmp_path, upright):
    files = [picture(kind) for kind in ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")]
    files += [picture(kind, orientation=6) for kind in ("JPEG", "PNG", "TIFF", "WEBP")]
    files += [picture("AVIF", orientation=8, speed=10, quality=95), picture("JPEG2000", 120, 90)]
    files += [picture("JPEG", orientation=5, mode="CMYK"), picture("JPEG", orientation=3, progressive=True)]
    files += [picture("JPEG", orientation=8, icc_profile=bytes(size)) for size in (30_000, 200_000)]
    files += [with_exif_last(picture("PNG", orientation=6)), picture("TIFF", compression="tiff_lzw")]
    files += [picture("WEBP", mode="RGBA", lossless=True)]
    assert min(map(len, files)) > HEAD
    shapes = feedline.Pipeline(len(files))
    grouped = named(tmp_path, files)
    encoded, _ = fn.readers.file(files=[str(tmp_path / str(number)) for number in range(len(files))])
    shapes.set_outputs(fn.peek_image_shape(encoded, adjust_orientation=upright))
    want = [width / height for height, width, _ in shapes.run()[0]]
    assert (2 / 3 in want) == upright
    assert ratios(tmp_path, grouped, adjust_orientation=upright) == want


@pytest.mark.parametrize("kind", ["folder", "csv", "paths", "tar", "tfrecord", "none", "snappy", "zstd"])
def test_every_reader_finds_its_images_and_passes_over_a_bad_one(tmp_path, kind):
    files = [picture("JPEG"), b"no image at all", picture("PNG", 100, 400), b"", picture("JPEG", orientation=6)]
    listing = listing_of(versions.write(kind, tmp_path, files), versions.KINDS[kind][1](**BY_RATIO))
    assert listing.columns["group_keys"].tolist() == pytest.approx([1.5, 1.5, 0.25, 0.25, 2 / 3])
    assert any("headers cannot be read" in warning and "and 1 more" in warning for warning in listing.warnings)


def test_records_are_parsed_for_their_images(tmp_path):
    files = [picture("JPEG"), picture("PNG", 100, 400)]
    options = written.write_records(tmp_path, [written.record(file, 0) for file in files])
    assert ratios(tmp_path, fn.readers.mxnet(**options, **BY_RATIO)[0]) == [1.5, 0.25]
    database = written.write_database(tmp_path / "db", [written.datum(file, 0) for file in files])
    assert ratios(tmp_path, fn.readers.caffe(path=database, **BY_RATIO)[0]) == [1.5, 0.25]


def test_the_sources_of_a_mix_are_measured_as_its_decoder_turns_them(tmp_path):
    for kind in ("folder", "tar"):
        versions.write(kind, tmp_path, [picture("JPEG", orientation=6)])
    mixed = fn.readers.mix(
        [versions.KINDS[kind][1]() for kind in ("folder", "tar")], group_by="aspect_ratio", group_size=2
    )
    assert ratios(tmp_path, mixed, adjust_orientation=True) == [2 / 3]
    assert ratios(tmp_path, mixed, adjust_orientation=False) == [1.5]


@pytest.mark.parametrize(("kind", "heads"), [("JPEG", 1), ("PNG", 2), ("WEBP", 1), ("BMP", 1)])
def test_only_a_head_is_read(tmp_path, monkeypatch, kind, heads):
    sizes, read = [], LocalFiles.read

    def counting(source, indices, copies, contents, *more):
        sizes.extend(contents.counts)
        return read(source, indices, copies, contents, *more)

    monkeypatch.setattr(LocalFiles, "read", counting)
    video = b"\0\0\0\x18ftypmp42" + bytes(20 * HEAD)
    assert ratios(tmp_path, named(tmp_path, [picture(kind)] * 299 + [video])) == [1.5] * 300
    assert max(sizes) == HEAD and len(sizes) <= (300 + 64) * heads


def test_a_tar_gives_the_member_that_is_decoded_or_else_its_first_image(tmp_path):
    members = {"0.txt": b"a caption", "0.png": picture("PNG", 10, 20), "0.jpg": picture("JPEG")}
    write_tar(tmp_path / "s.tar", members)
    outputs = fn.readers.webdataset(paths="s.tar", ext=["txt", "png", "jpg"], **BY_RATIO)
    assert ratios(tmp_path, outputs[2], adjust_orientation=True) == [1.5]
    assert ratios(tmp_path, outputs[0]) == [0.5]


def test_coco_is_believed_where_it_states_a_size(tmp_path):
    versions.write("coco", tmp_path, [b"not read", picture("JPEG")])
    images = [{"id": 0, "file_name": "d/0.jpg", "width": 10, "height": 40}, {"id": 1, "file_name": "d/1.jpg"}]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "annotations": [], "categories": []}))
    assert ratios(tmp_path, versions.KINDS["coco"][1](**BY_RATIO)) == [0.25, 1.5]


def test_a_store_is_read_and_its_refusal_is_no_bad_sample(tmp_path, store):
    versions.write("folder", tmp_path, [picture("JPEG"), picture("PNG", 100, 400)])
    root = store.upload(tmp_path, scheme="s3")
    assert ratios(root, versions.KINDS["folder"][1](**BY_RATIO)) == [1.5, 0.25]
    store.fail("d/1.jpg", 403, forever=True)
    with pytest.raises(DataError, match=r"d/1.jpg.*access was refused"):
        listing_of(root, versions.KINDS["folder"][1](**BY_RATIO))
