"""What is drawn of given tensors, by what their graph says of them. Nothing runs the graphs."""

import numpy as np
import pytest
from PIL import ImageFont

from feedline import fn, types
from feedline_server.control.preview import lettering
from feedline_server.control.preview.painting import CARD, colour_of
from tests.server.control.preview.drawing import arrays, drawn
from tests.support import MEAN, STD, noise, spread

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

(PHOTO,) = noise([(150, 200, 3)])
BLACK = np.zeros((150, 200, 3), np.uint8)


def photos(**decoding):
    files, labels = fn.readers.file(file_root=".")
    return fn.decoders.image(files, **decoding), labels


def coco(**options):
    files, *rest = fn.readers.coco(annotations_file="a.json", **options)
    return fn.decoders.image(files), *rest


@pytest.mark.parametrize(
    ("tensor", "layout"),
    [
        (PHOTO, "HWC"),
        (PHOTO, ""),
        (PHOTO.transpose(2, 0, 1), "CHW"),
        (PHOTO.transpose(2, 0, 1), ""),
        (PHOTO.transpose(1, 0, 2), "WHC"),
        (np.dstack([PHOTO, PHOTO[..., :1]]), "HWC"),
        (np.stack([BLACK, PHOTO, BLACK]), "DHWC"),
        (np.stack([BLACK, PHOTO, BLACK]).transpose(3, 0, 1, 2), "CDHW"),
    ],
)
def test_every_layout_gives_the_pixels(tensor, layout):
    np.testing.assert_array_equal(arrays(tensor, layouts=[layout])[0], PHOTO)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint16", "int32", "uint64", "int64", "float16", "float32", "float64", "bool"]
)
def test_other_types_are_stretched_and_one_channel_is_grey(dtype):
    tensor = spread(np.random.default_rng(0), (150, 200), dtype)
    values = tensor.astype(np.float64)
    want = (values - values.min()) / np.ptp(values) * 255
    np.testing.assert_allclose(arrays(tensor)[0], np.dstack([want] * 3), atol=0.51)


def test_all_tiles_share_one_scale_which_odd_values_do_not_spoil():
    bright = PHOTO.astype(np.float64)
    bright[0, :3, 0] = np.nan, np.inf, -1e300
    (first, _), (second, _) = drawn([fn.readers.numpy(file_root=".")], [bright], [PHOTO / 2])
    np.testing.assert_array_equal(first[1:], PHOTO[1:])
    np.testing.assert_allclose(second, PHOTO / 2, atol=0.51)
    assert not arrays(np.full((150, 200), np.nan))[0].any()


@pytest.mark.parametrize("options", [{}, {"scale": 40, "shift": 128, "output_layout": "HWC"}, {"pad_output": True}])
def test_constant_normalisation_is_undone(options):
    dim = PHOTO // 2 + 30  # which stretching would change
    tensor = ((dim - np.array(MEAN)) / STD * options.get("scale", 1) + options.get("shift", 0)).astype(np.float32)
    tensor = np.dstack([tensor, 0 * tensor[..., :1]]) if "pad_output" in options else tensor
    node = fn.crop_mirror_normalize(photos()[0], mean=MEAN, std=STD, **options)
    ((pixels, _),) = drawn([node], [tensor if "output_layout" in options else tensor.transpose(2, 0, 1)])
    np.testing.assert_array_equal(pixels, dim)


def test_what_cannot_be_undone_is_stretched():
    drawn_mean = fn.crop_mirror_normalize(photos()[0], mean=fn.random.uniform(), output_layout="HWC")
    scaled = fn.crop_mirror_normalize(photos()[0], output_layout="HWC") / 255
    for node in (drawn_mean, scaled):
        np.testing.assert_array_equal(drawn([node], [PHOTO / np.float32(255)])[0][0], PHOTO)


def test_bgr_is_shown_in_its_true_colours():
    np.testing.assert_array_equal(drawn(photos(output_type=types.BGR)[:1], [PHOTO[..., ::-1]])[0][0], PHOTO)


@pytest.mark.parametrize("bands", [1, 2, 5, 13])
@pytest.mark.parametrize("dtype", [types.INT16, types.UINT32, types.FLOAT64])
def test_stored_numbers_show_their_first_band(bands, dtype):
    ramp = np.broadcast_to(np.arange(200)[:, None] * 100 + np.arange(bands), (150, 200, bands))
    tensor = ramp.astype(types.to_numpy_type(dtype))
    ((pixels, _),) = drawn(photos(output_type=types.RAW, dtype=dtype)[:1], [tensor])
    assert pixels.shape == PHOTO.shape
    if bands > 1 or dtype != types.UINT32:  # which is a mask
        assert np.abs(pixels[0, :, 0] - np.linspace(0, 255, 200)).max() <= 1


def test_sizes():
    images = photos()[:1]
    (small, _), (smaller, _) = drawn(images, [PHOTO[:40, :80]], [PHOTO[:7, :1]])
    np.testing.assert_array_equal(small, PHOTO[:40, :80].repeat(3, 0).repeat(3, 1))
    assert smaller.shape == (21, 3, 3)
    stripes = np.zeros((320, 640, 3), np.uint8)
    stripes[:, ::2] = 200
    (halved, _), (thin, _), (_, empty) = drawn(images, [stripes], [np.zeros((1, 90_000, 3), np.uint8)], [PHOTO[:0]])
    np.testing.assert_array_equal(halved, np.full((160, 320, 3), 100))
    assert thin.shape == (1, 320, 3) and empty.lines[0].endswith("uint8 [0, 200, 3]")


def test_two_views_lie_side_by_side():
    pixels, _ = arrays(PHOTO, 255 - PHOTO)
    np.testing.assert_array_equal([pixels[:, :200], pixels[:, -200:]], [PHOTO, 255 - PHOTO])


@pytest.mark.parametrize("mask_first", [False, True])
def test_a_mask_lies_over_a_slice_that_holds_its_object(mask_first):
    (volume,), mask = noise([(1, 20, 150, 200)]), np.zeros((1, 20, 150, 200), np.uint8)
    mask[0, 2:5, 30:60, 100:180] = 2
    pixels, depiction = arrays(*[volume, mask][:: -1 if mask_first else 1])
    grey, inside = np.dstack([volume[0, 3]] * 3), mask[0, 3] > 0
    np.testing.assert_array_equal(pixels[~inside], grey[~inside])
    np.testing.assert_allclose(
        pixels[31:59, 101:179], (0.6 * grey + 0.4 * np.array(colour_of(2)))[31:59, 101:179], 0, 1
    )
    assert (pixels[30, 100:180] == colour_of(2)).all() and depiction.label == "mask: 2"


def test_a_mask_of_another_size_gets_its_own_place():
    pixels, _ = arrays(PHOTO, np.full((150, 50), 3, np.int32))
    np.testing.assert_array_equal(pixels[:, :200], PHOTO)
    assert pixels[:, -50:].any(axis=2).all()


@pytest.mark.parametrize("layout", ["ft", "tf"])
def test_a_spectrogram_has_low_frequencies_at_the_bottom_and_a_logarithmic_scale(layout):
    node = fn.spectrogram(fn.decoders.audio(fn.readers.file(file_root=".")[0], downmix=True)[0], layout=layout)
    power = np.zeros((80, 100), np.float32)
    power[:8, :50], power[-8:, 50:] = 1, 1e-4
    ((pixels, _),) = drawn([node], [power if layout == "ft" else power.T])
    light = pixels.sum(axis=2, dtype=int)
    assert light[-16:, :160].min() > 600 > 400 > light[:16, 160:].min() > 200 and light[16:-16].max() < 20
    assert np.ptp(pixels[0, -1]) > 100  # a colour


@pytest.mark.parametrize("channels", [(), (2,)])
def test_a_waveform(channels):
    node = fn.decoders.audio(fn.readers.file(file_root=".")[0], downmix=not channels)[0]
    wave = np.sin(np.arange(32_000, dtype=np.float32)) * np.repeat(np.float32([0.5, 0.125]), 16_000)
    ((pixels, _),) = drawn([node], [np.stack([wave, 0 * wave], 1) if channels else wave])
    heights = (pixels != CARD).any(axis=2).sum(axis=0)
    np.testing.assert_allclose([heights[:159], heights[161:]], np.tile([[160], [40]], 159), atol=2)


def test_a_manifests_sound_is_drawn_beside_its_spectrogram():
    audio = fn.readers.nemo_asr(manifest_filepaths="train.json")[0]
    spectrum = np.ones((80, 100), np.float32)
    ((alone, _),) = drawn([fn.spectrogram(audio)], [spectrum])
    ((both, _),) = drawn([fn.spectrogram(audio), audio], [spectrum, np.ones(32_000, np.float32)])
    assert both.size > alone.size


def outline(pixels, label):
    """Of a box at the top, which has its tag inside."""
    y, x = np.nonzero((pixels == colour_of(label)).all(axis=2))
    return [x.min(), y.min(), x.max() + 1, y.max() + 1]


@pytest.mark.parametrize("ratio", [False, True])
@pytest.mark.parametrize("ltrb", [False, True])
def test_boxes_in_every_form_of_the_reader(ltrb, ratio):
    boxes = np.float32([[10, 5, 90, 100] if ltrb else [10, 5, 80, 95], [0, 0, 0, 0]]) / ([200, 150] * 2 if ratio else 1)
    ((pixels, depiction),) = drawn(coco(ltrb=ltrb, ratio=ratio), [BLACK, boxes, np.int32([2, -1])])
    assert outline(pixels, 2) == [10, 5, 90, 100] and depiction.label == "dog"
    assert not pixels[30:97, 13:87].any()


def test_the_last_operator_decides_the_form_and_an_id_is_no_label():
    images, boxes, labels, ids = coco(ratio=True, image_ids=True)
    _, _, boxes, labels = fn.random_bbox_crop(boxes, labels, bbox_layout="yxYX")
    sample = BLACK, np.int32([1]), np.float32([[0.1, 0.25, 0.8, 0.5]]), np.int32([3])
    ((pixels, depiction),) = drawn([images, ids, boxes, labels], sample)
    assert outline(pixels, 3) == [50, 15, 100, 120] and depiction.label == "fox"


@pytest.mark.parametrize("row", [[100, 5, 160, 100], [100, 5, 60, 95]])
def test_the_form_of_other_boxes_is_guessed(row):
    pixels, depiction = arrays(BLACK, np.float32([row, [np.nan] * 4]), np.int64([7, 7]))
    assert outline(pixels, 7) == [100, 5, 160, 100] and depiction.label == "7"


@pytest.mark.parametrize("offset", [False, True])
@pytest.mark.parametrize("labelled", [False, True])
def test_encoded_boxes_are_decoded_and_drawn_once(offset, labelled):
    images, boxes, labels = coco(ltrb=True, ratio=True)
    anchors = np.array([[0, 0, 0.5, 0.5], [0, 0, 0.6, 0.9], [0.5, 0.5, 1, 1]])
    norms = {"means": [0.1] * 4, "stds": [0.1, 0.1, 0.2, 0.2]} if offset else {}
    encoded = fn.box_encoder(boxes, labels, anchors=anchors.ravel().tolist(), offset=offset, **norms)
    middles, extents, centre, size = anchors[:, :2] / 2 + anchors[:, 2:] / 2, anchors[:, 2:] - anchors[:, :2], 0.3, 0.4
    if offset:
        table = (np.hstack([(centre - middles) / extents, np.log(size / extents)]) - 0.1) / norms["stds"]
        table[2] = 0
    else:
        table = [[centre, centre, size, size]] * 2 + [[*middles[2], *extents[2]]]
    nodes, sample = [images, *encoded], [BLACK, np.float32(table), np.int32([1, 1, 0])]
    ((pixels, depiction),) = drawn(nodes[: 2 + labelled], sample[: 2 + labelled])
    assert outline(pixels, 1 if labelled else None) == [20, 15, 100, 75] and len(depiction.panels[0].boxes) == 1
    assert depiction.label == ("cat" if labelled else None)


def test_labels():
    images, labels = photos()
    hot = fn.one_hot(labels, num_classes=4)
    colour, size = fn.readers.table(path="a.csv", label_columns=["colour", "size"])
    for nodes, values, text in (
        ([labels], [np.int32([1])], "cat"),
        ([labels], [np.int32([9])], "9"),
        ([labels + 1], [np.int32([1])], "1"),
        ([fn.cast(labels, dtype=types.FLOAT)], [np.float32([2])], "dog"),
        ([images.shape()[0], labels], [np.int64(3), np.int32([2])], "dog"),
        ([hot], [np.float32([0, 0, 1, 0])], "dog"),
        ([hot * 0.5], [np.float32([0, 0.25, 0.75, 0])], "0.75 dog + 0.25 cat"),
        ([hot * 0.9 + 0.025], [np.float32([0.025, 0.925, 0.025, 0.025])], "0.93 cat"),
        ([size], [np.int32([1, 0, 1])], "small (2), large"),
        ([colour], [np.float64([0.25])], "0.25"),
    ):
        assert drawn([images, *nodes], [PHOTO, *values])[0][1].label == text


def test_a_short_text_is_a_label():
    files, captions = fn.readers.webdataset(paths="a.tar", ext=["jpg", "txt"])
    caption = np.frombuffer("un café\nnoir".encode(), np.uint8)
    assert drawn([fn.decoders.image(files), captions], [PHOTO, caption])[0][1].label == "un café noir"


def test_a_long_text_is_cut_and_its_tokens_are_no_curve():
    text, _ = fn.readers.file(file_root=".")
    ids, _ = fn.tokenize(text, tokenizer="tokenizer.json", max_length=77)
    written = "<b>👩\u200d🚀</b> " + "猫" * 999
    ((_, depiction),) = drawn([text, ids], [np.frombuffer(written.encode("utf-8-sig"), np.uint8), np.arange(77)])
    assert depiction.label == written[: 11 + 334] + "…"
    assert not depiction.panels and depiction.lines[1].endswith(": int64 [77]")


def test_without_a_picture_the_outputs_are_written():
    ((pixels, depiction),) = drawn(fn.readers.file(file_root="."), [PHOTO.ravel(), np.int32([1])])
    assert [line.split(": ")[1] for line in depiction.lines] == ["uint8 [90000]", "cat"]
    assert pixels.max() > 200 and (pixels[0] == CARD).all()


@pytest.fixture(params=["installed", "Pillow's own"])
def font(request, monkeypatch):
    if request.param != "installed":
        own = ImageFont.load_default(12)
        monkeypatch.setattr(lettering, "font", lambda: own)
    lettering._legible.cache_clear()
    yield lettering.font()
    lettering._legible.cache_clear()


def test_any_name_fits_its_line(font):
    assert lettering.as_unicode("caf\udce9 \ud800 é") == r"caf\xe9 \ud800 é"
    assert lettering.fitted("a\nb\x00\u202e猫", 300) == r"a\nb\x00\u202e\u732b"
    assert lettering.fitted("cafe\u0301", 300) == ("café" if font.getname()[0] == "DejaVu Sans" else "cafe")
    for keep_end, start, end in ((True, "…xx", "x.jpg"), (False, "cats/x", "xx…")):
        line = lettering.fitted(f"cats/{'x' * 1_000_000}.jpg", 160, keep_end)
        assert line.startswith(start) and line.endswith(end) and 140 < font.getlength(line) <= 160
