"""COCO annotations beside images that EXIF turns, or whose size is not the stated one."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

import feedline
from feedline import fn
from feedline_server.engine import local
from feedline_server.engine.compile.dataset import attach_dataset, list_dataset
from tests.support import outputs_of

WIDE, SQUARE = (24, 40), (40, 40)
TURNED = range(2, 9)
AMBIGUOUS = r"sample 0 \(p.\w+\): EXIF turns or mirrors .*upright_annotations=True.*adjust_orientation=False"


def bounds(bright):
    ys, xs = np.nonzero(bright)
    return [int(xs.min()), int(ys.min()), int(xs.max()) + 1, int(ys.max()) + 1]


def photo(folder, orientation, frame, shape=WIDE, extension="jpg", objects=1, **stated):
    """A bright box on black, annotated on the "upright" or the "stored" picture."""
    pixels = np.zeros((*shape, 3), np.uint8)
    pixels[:8, 8:16] = 255
    image = Image.fromarray(pixels)
    image.getexif()[0x112] = orientation
    seen = ImageOps.exif_transpose(image) if frame == "upright" else image
    image.save(folder / f"p.{extension}", exif=image.getexif(), quality=95)
    left, top, right, bottom = bounds(np.asarray(seen)[..., 0])
    note = {"image_id": 1, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}
    note["segmentation"] = [[left, top, right, top, right, bottom, left, bottom]]
    entry = {"id": 1, "file_name": f"p.{extension}", "width": seen.width, "height": seen.height} | stated
    data = {"images": [entry], "categories": [{"id": 1}], "annotations": [note] * objects}
    (folder / "notes.json").write_text(json.dumps(data))
    return folder / "notes.json"


def agrees(path, adjust=True, decode=fn.decoders.image, **options):
    files, boxes, _, *masks = fn.readers.coco(annotations_file=path, ltrb=True, **options)
    outputs = outputs_of("cpu", (decode(files, adjust_orientation=adjust), boxes, *masks), 1)
    image, boxes, *masks = (np.array(output.at(0)) for output in outputs)
    bright = image[..., 0] > 128
    scale = np.tile(bright.shape[::-1], 2) if options.get("ratio") else 1
    masks_agree = all(np.array_equal(mask[..., 0] > 0, bright) for mask in masks)
    return masks_agree and all(np.allclose(box * scale, bounds(bright)) for box in boxes)


@pytest.mark.parametrize(
    "extension", ["jpg", "png", "tif", *(pytest.param(one, marks=pytest.mark.slow) for one in ("webp", "avif"))]
)
@pytest.mark.parametrize("shape", [WIDE, SQUARE])
def test_every_orientation_agrees_or_is_refused_with_a_way_out(tmp_path, extension, shape):
    options = {"pixelwise_masks": True, "ratio": True}
    assert agrees(photo(tmp_path, 1, "stored", shape, extension), **options)
    for orientation in TURNED:
        path = photo(tmp_path, orientation, "stored", shape, extension)
        with pytest.raises(feedline.DataError, match=AMBIGUOUS):
            agrees(path, **options)
        assert agrees(path, adjust=False, **options)

        path = photo(tmp_path, orientation, "upright", shape, extension)
        assert agrees(path, upright_annotations=True, **options)
        if orientation > 4 and shape != SQUARE:
            assert agrees(path, **options)
            with pytest.raises(feedline.DataError, match="leave the decoder's 'adjust_orientation' on"):
                agrees(path, adjust=False, **options)
        else:
            with pytest.raises(feedline.DataError, match=AMBIGUOUS):
                agrees(path, **options)


@pytest.mark.parametrize(
    "decode",
    [
        fn.decoders.image_random_crop,
        lambda files, **options: fn.decoders.image_crop(files, crop=[8, 8], **options),
        lambda files, **options: fn.decoders.image_slice(fn.copy(files), start=[0, 0], shape=[8, 8], **options),
    ],
)
def test_decoders_that_crop_are_checked_too(tmp_path, decode):
    with pytest.raises(feedline.DataError, match=AMBIGUOUS):
        agrees(photo(tmp_path, 3, "stored"), decode=decode)


def test_upright_coordinates_beside_the_stored_size_or_none(tmp_path):
    for stated in ({"width": None}, {"width": 40, "height": 24}):
        with pytest.raises(feedline.DataError, match=AMBIGUOUS):
            agrees(path := photo(tmp_path, 6, "upright", **stated))
        assert agrees(path, upright_annotations=True)
    for option in ("ratio", "pixelwise_masks"):
        with pytest.raises(feedline.DataError, match="Swap 'width' and 'height'"):
            agrees(path, upright_annotations=True, **{option: True})
    with pytest.raises(feedline.ArgumentError, match="Leave out one of the two"):
        agrees(path, adjust=False, upright_annotations=True)


@pytest.mark.parametrize(
    ("size", "options", "is_refused"),
    [
        ((20, 12), {}, True),
        ((20, 12), {"ratio": True}, False),
        ((17, 10), {"ratio": True}, False),
        ((20, 12), {"ratio": True, "pixelwise_masks": True}, True),
        ((24, 40), {"ratio": True}, True),
        ((20, 20), {"ratio": True}, True),
        ((20, 20), {"ratio": True, "check_sizes": False}, False),
    ],
)
def test_an_image_of_another_size(tmp_path, size, options, is_refused):
    path = photo(tmp_path, 1, "stored")
    Image.new("RGB", size).save(tmp_path / "p.jpg")
    files, *rest = fn.readers.coco(annotations_file=path, **options)
    if is_refused:
        with pytest.raises(feedline.DataError, match=f"as {size[0]}x{size[1]}, .* states 40x24.*check_sizes=False"):
            outputs_of("cpu", (fn.decoders.image(files), *rest), 1)
    else:
        boxes = outputs_of("cpu", (fn.decoders.image(files), *rest), 1)[1]
        np.testing.assert_allclose(boxes.at(0), [[8 / 40, 0, 8 / 40, 8 / 24]], rtol=1e-6)


def test_a_turned_image_is_read_where_nothing_could_disagree(tmp_path):
    files, boxes, labels = fn.readers.coco(annotations_file=photo(tmp_path, 6, "stored"))
    assert outputs_of("cpu", (fn.decoders.image(files), labels), 1)[0].at(0).shape == (40, 24, 3)
    assert outputs_of("cpu", (files, boxes), 1)[1].at(0).tolist() == [[8, 0, 8, 8]]
    assert agrees(photo(tmp_path, 6, "stored", objects=0))


def test_a_listing_without_sizes_gives_the_samples_that_it_gave(tmp_path, monkeypatch):
    def without_sizes(graph, roots):
        (listing,) = list_dataset(graph, roots)
        listings = [replace(listing, columns={k: v for k, v in listing.columns.items() if k != "stated_sizes"})]
        attach_dataset(graph, listings, roots)
        return listings

    monkeypatch.setattr(local, "list_dataset", without_sizes)
    assert not agrees(photo(tmp_path, 6, "stored"))
