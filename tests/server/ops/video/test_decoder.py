"""decoders.video"""

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline_server.data.formats.video import clips
from feedline_server.graph import hangs
from tests.server.data.formats.shard_files import write_tar
from tests.server.ops.video.videos import plain, video, write
from tests.support import assert_same, outputs_of, source


@pytest.fixture(autouse=True)
def _pyav():
    pytest.importorskip("av")


def decode(*files, device="cpu", **arguments):
    encoded = source([np.frombuffer(file, np.uint8) for file in files])
    return list(outputs_of(device, fn.decoders.video(encoded, **arguments), len(files))[0])


def test_whole_videos_of_any_kinds(device):
    files = [video(kind) for kind in ("h264.ts", "turned_90.mp4", "odd_vp9.webm", "edit_list.mp4", "av1.webm")]
    assert_same(decode(*files, device=device), [plain(file)[0] for file in files])


@pytest.mark.parametrize(
    ("arguments", "frames"),
    [
        ({"frames": [30, 2, 30]}, [30, 2, 30]),
        ({"frames": [41, -2], "pad_mode": "symmetric"}, [38, 1]),
        ({"frames": [41, -2], "pad_mode": "reflect"}, [37, 2]),
        ({"frames": [41, -2], "pad_mode": "edge"}, [39, 0]),
        ({"frames": [41]}, [-1]),
        ({"start_frame": 35, "end_frame": 42, "stride": 2}, [35, 37, 39, -1]),
        ({"start_frame": 35, "sequence_length": 4, "stride": 2, "pad_mode": "none"}, [35, 37, 39]),
        ({"sequence_length": 2, "stride": 4, "clip_pos": 1}, [35, 39]),
        ({"sequence_length": 2, "stride": 4, "clip_pos": 0.5}, [18, 22]),
        ({"fps": 2.5}, [0, 10, 20, 30]),
    ],
)
def test_chosen_frames(arguments, frames):
    pixels = plain(video("open_gop.mp4"))[0]
    with_padding = np.concatenate([pixels, np.full_like(pixels[:1], 9)])
    assert_same(decode(video("open_gop.mp4"), fill_value=9, **arguments), [with_padding[frames]])


def test_frames_may_differ_between_samples():
    file, frames = video("hevc.mp4"), [np.int32([3]), np.int32([20, 9])]
    assert_same(decode(file, file, frames=source(frames)), [plain(file)[0][own] for own in frames])


def test_bytes_from_a_tar_or_a_folder(tmp_path):
    write_tar(tmp_path / "s.tar", {"0.mp4": video("vp9.mp4")})
    write(tmp_path, {"a/cover.jpg": b"", "a/v.mp4": "vp9.mp4"})
    files = fn.readers.webdataset(paths=tmp_path / "s.tar", ext="mp4"), fn.readers.file(file_root=tmp_path)[0]
    for clips_ in outputs_of("cpu", tuple(fn.experimental.decoders.video(one, frames=[13]) for one in files), 1):
        assert_same(list(clips_), [plain(video("vp9.mp4"))[0][[13]]])


@pytest.mark.parametrize(
    ("size", "arguments", "message"),
    [
        (0, {}, "the file is empty"),
        (2000, {}, "cut short"),
        (None, {"start_frame": 30}, "'start_frame' is 30, and it has 20 frames"),
        (None, {"frames": [25], "pad_mode": "none"}, "no frame 25"),
    ],
)
def test_a_bad_sample_is_named(size, arguments, message):
    with pytest.raises(feedline.DataError, match=rf"sample 1\b.*{message}"):
        decode(video("h264.mkv"), video("h264.mkv", 20)[:size], **arguments)


def test_a_clips_length_has_a_limit():
    with pytest.raises(feedline.DataError, match="the limit is 65,536"):
        decode(video("h264.mp4"), end_frame=2**31 - 1)


def test_a_video_that_hangs_the_decoder_is_given_up(monkeypatch):
    def spin(track):
        while True:
            pass

    monkeypatch.setenv("FEEDLINE_DECODE_SECONDS", "0.2")
    monkeypatch.setattr(hangs, "_hung", {})
    monkeypatch.setattr(clips, "decoder_for", spin)
    with pytest.raises(feedline.DataError, match="it hangs the decoder"):
        decode(video("h264.mp4"))
