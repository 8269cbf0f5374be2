"""Clips, as strips of frames."""

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline_server.control.preview import clips
from feedline_server.control.preview.painting import colour_of
from tests.harness.service import Service
from tests.server.control.preview.drawing import arrays, drawn
from tests.server.control.preview.tiles import tiles_of
from tests.server.ops.video.videos import encode, plain, write
from tests.support import MEAN, STD, noise

(CLIP,) = noise([(15, 72, 100, 3)])
SHOWN = CLIP[::2]
PLACES = [f"{place}/15" for place in range(1, 16, 2)]
# The frames' tags cover what is below.
CLEAR = 72 - 16


def frames_in(pixels, row=0):
    """The part of each that is in sight."""
    return np.stack([pixels[74 * row :][:CLEAR, left : left + 100] for left in range(0, pixels.shape[1], 102)])


def names(depiction):
    return [panel.frame for panel in depiction.panels]


def video(**options):
    return fn.readers.video(file_root=".", sequence_length=15, **options)


@pytest.mark.parametrize("layout", ["FHWC", "FCHW", "CFHW", "HWFC"])
def test_every_layout_gives_evenly_spread_frames(layout):
    pixels, depiction = arrays(CLIP.transpose(["FHWC".index(axis) for axis in layout]), layouts=[layout])
    np.testing.assert_array_equal(frames_in(pixels), SHOWN[:, :CLEAR])
    assert (names(depiction), depiction.note) == (PLACES, "8 of 15 frames")


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 0, 1, 2)])
def test_a_videos_frames_are_known_without_a_layout(axes):
    ((pixels, _),) = drawn(
        [fn.reshape(fn.transpose(video()[0], perm=axes), src_dims=[0, 1, 2, 3], layout="")], [CLIP.transpose(axes)]
    )
    np.testing.assert_array_equal(frames_in(pixels), SHOWN[:, :CLEAR])


@pytest.mark.parametrize("length", [1, 8])
def test_a_short_clip_is_whole(length):
    pixels, depiction = arrays(CLIP[:length], layouts=["FHWC"])
    np.testing.assert_array_equal(frames_in(pixels), CLIP[:length, :CLEAR])
    assert depiction.note is None


def test_huge_frames_are_fewer(monkeypatch):
    monkeypatch.setattr(clips, "MAX_SAMPLE_BYTES", 7 * CLIP[0].nbytes)
    assert names(arrays(CLIP, layouts=["FHWC"])[1]) == ["1/15", "8/15", "15/15"]


def test_frames_have_their_readers_numbers_unless_they_may_be_reordered():
    clip, label, numbers = video(enable_frame_num="sequence")
    sample = [CLIP, [2], np.array([*range(100, 113), -1, -1], np.int32)]
    ((_, depiction),) = drawn([fn.flip(clip), label, numbers], sample)
    assert (names(depiction), depiction.label) == ([*map(str, range(100, 113, 2)), "pad"], "dog")
    for other in (fn.sequence_rearrange(clip, new_order=list(range(15))[::-1]), video()[0]):
        assert names(drawn([other, label, numbers], sample)[0][1]) == PLACES


def test_each_clip_has_a_row():
    pixels, _ = arrays(CLIP, 255 - CLIP[:8], layouts=["FHWC", "FHWC"])
    np.testing.assert_array_equal(frames_in(pixels), SHOWN[:, :CLEAR])
    np.testing.assert_array_equal(frames_in(pixels, 1), 255 - CLIP[:8, :CLEAR])


@pytest.mark.parametrize("layout", ["FHW", ""])
def test_each_frame_has_its_own_mask(layout):
    mask = np.zeros(CLIP.shape[:3], np.int32)
    mask[np.arange(15), np.arange(15)] = 3
    pixels, depiction = arrays(CLIP, mask, layouts=["FHWC", layout])
    np.testing.assert_array_equal((frames_in(pixels) == colour_of(3)).all(axis=3), mask[::2, :CLEAR] > 0)
    assert (len(pixels), depiction.label) == (72, "mask: 3")


def test_a_service_shows_the_frames_of_the_files(tmp_path):
    pytest.importorskip("av")
    files = {f"{name}/a.mp4": encode("mp4", "libx264", size=(100, 72), seed=len(name)) for name in ("run", "swim")}
    write(tmp_path, files)
    clip, *others = video(clips_per_video=2, stride=2, enable_frame_num="sequence")
    pipeline = feedline.Pipeline(3)
    pipeline.set_outputs(clip, fn.crop_mirror_normalize(clip, mean=MEAN, std=STD, output_layout="CFHW"), *others)
    with Service(tmp_path) as service:
        service.add_worker()
        service.client.register("clips", pipeline)
        tiles = tiles_of(service, "clips", parts=True)
    assert [(tile["label"], tile["note"]) for tile in tiles] == [
        (name, "8 of 15 frames") for name in ("run", "run", "swim", "swim")
    ]
    for tile in tiles:
        numbers = [int(tag["name"]) for tag in tile["parts"]["tags"]]
        assert numbers == [*range(numbers[0], numbers[0] + 29, 4)] * 2
        for row in range(2):
            np.testing.assert_array_equal(
                frames_in(tile["pixels"], row), plain(files[tile["name"]])[0][numbers[:8], :CLEAR]
            )
