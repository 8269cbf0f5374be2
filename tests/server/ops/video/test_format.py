"""A file's index, and clips from it, against decoding the whole file."""

import io
import os
import random
import struct

import numpy as np
import pytest

from feedline_server.data.formats.video import index as index_module
from feedline_server.data.formats.video import scan as scan_module
from feedline_server.data.formats.video.clips import ChangedError, Clip
from feedline_server.data.formats.video.index import Index, Track
from feedline_server.data.formats.video.library import VideoError
from feedline_server.data.formats.video.scan import scan
from tests.server.ops.video.videos import H264, KINDS, decoded, encode, plain, remux, video

av = pytest.importorskip("av")


def index_of(data):
    """As a snapshot gives it back."""
    index, _ = scan(io.BytesIO(data), len(data))
    return Index(Track.load(index.track.dump()), bytes(index.stored))


@pytest.mark.parametrize("kind", KINDS)
def test_any_frames_are_those_of_a_plain_decode(kind, monkeypatch):
    monkeypatch.setattr(index_module, "_LEAST_PAGE", 15)
    data, rng = video(kind), random.Random(kind)
    index, (pixels, times) = index_of(data), plain(data)
    assert (index.frames, *index.track.shape) == pixels.shape[:3]
    every = np.arange(index.frames)
    np.testing.assert_allclose(index.seconds(every), times, atol=1e-9)
    assert index.frames_at(times + 0.01).tolist() == index.frames_at(times, rounds_up=True).tolist() == every.tolist()
    for frames in [[n] for n in range(7, 23)] + [rng.choices(range(index.frames), k=4) for _ in range(4)] + [every]:
        np.testing.assert_array_equal(decoded(index, data, frames), pixels[frames], str(frames))


@pytest.mark.parametrize(
    ("extension", "codec", "more"),
    [
        ("mov", "prores", {"pixels": "yuv422p10le"}),
        ("mkv", "ffv1", {}),
        ("mpg", "mpeg2video", {"options": {"bf": "2"}}),
        ("mpg", "mpeg1video", {}),
        ("avi", "msmpeg4", {}),
        ("avi", "msmpeg4v2", {}),
        ("flv", "flv", {}),
        ("wmv", "wmv2", {}),
        ("3gp", "h263", {"size": (128, 96)}),
        ("ivf", "libvpx", {}),
    ],
)
def test_older_formats_are_exact_too(extension, codec, more):
    data = encode(extension, codec, frames=20, **more)
    np.testing.assert_array_equal(decoded(index_of(data), data, [19, 11, 13]), plain(data)[0][[19, 11, 13]])


def without_times(number, packet):
    packet.pts = packet.dts = 512 * number


def as_key(number, packet):
    packet.is_keyframe = True


@pytest.mark.parametrize("kind", ["open_gop.mp4", "hevc.mp4"])
@pytest.mark.parametrize(
    ("format", "how"), [("matroska", {"first": 3}), ("mp4", {"edit": without_times}), ("mp4", {"edit": as_key})]
)
def test_a_careless_copy_is_exact(kind, format, how):
    data = remux(video(kind), io.BytesIO(), format, **how)
    index, (pixels, _) = index_of(data), plain(data)
    np.testing.assert_array_equal([decoded(index, data, [n])[0] for n in range(index.frames)], pixels)


@pytest.mark.parametrize(("x", "y"), [((-1, 0), (0, 1)), ((0, 1), (1, 0)), ((0, -1), (-1, 0))])
def test_a_mirrored_video_is_shown_as_its_matrix_says(x, y):
    data, upright = video("h264.mp4"), struct.pack(">5i", 65536, 0, 0, 0, 65536)
    at = data.index(upright, data.index(b"tkhd"))
    data = data[:at] + struct.pack(">5i", *(65536 * n for n in (*x, 0, *y))) + data[at + 20 :]
    stored, (shown,) = plain(video("h264.mp4"))[0][0], decoded(index_of(data), data, [0])
    rows, columns = np.indices(stored.shape[:2])
    new_x, new_y = x[0] * columns + y[0] * rows, x[1] * columns + y[1] * rows
    np.testing.assert_array_equal(shown[new_y - new_y.min(), new_x - new_x.min()], stored)


def test_a_reference_in_an_mp4_file_reaches_no_other_file(tmp_path, monkeypatch):
    """The track says that its packets lie in real.mp4, and its own are zeros."""
    data = remux(video("h264.mp4"), io.BytesIO(), "mov")
    (tmp_path / "real.mp4").write_bytes(data)
    monkeypatch.chdir(tmp_path)
    path = os.fsencode(tmp_path / "real.mp4")
    alias = bytes(10 + 28 + 12) + b"\x08real.mp4".ljust(64, b"\0") + bytes(16) + struct.pack(">hh", 1, 1) + bytes(16)
    alias += struct.pack(">hh", 2, len(path)) + path + bytes(len(path) % 2) + struct.pack(">hh", -1, 0)
    at, entry = data.index(b"url ", data.index(b"dref")) - 4, struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    edited = bytearray(data[:at] + entry + data[at + 12 :])
    for name in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        box = edited.rindex(name, 0, at) - 4
        edited[box : box + 4] = (int.from_bytes(edited[box : box + 4]) + len(alias)).to_bytes(4)
    first, end = edited.index(b"mdat") + 4, edited.index(b"moov") - 4
    edited[first:end] = bytes(end - first)
    with av.open(io.BytesIO(edited), options={"enable_drefs": "1", "use_absolute_path": "1"}) as follower:
        assert len(list(follower.decode(video=0))) == 40
    with pytest.raises(VideoError):
        index_of(bytes(edited))


def test_only_files_that_do_not_state_their_order_are_decoded_to_list_them(monkeypatch):
    real, calls = scan_module._by_decoding, []
    monkeypatch.setattr(scan_module, "_by_decoding", lambda *args: calls.append(kind) or real(*args))
    monkeypatch.delattr(scan_module.times, "require_order")
    for kind in KINDS:
        index_of(video(kind))
    assert calls == ["h264.avi", "open_gop.avi", "interlaced.mp4", "packed.avi"]


def test_a_clip_costs_the_same_in_a_long_file(monkeypatch):
    data = encode("mp4", **H264, frames=3000, size=(16, 16))
    index, loaded, load = index_of(data), [], index_module._load_page
    monkeypatch.setattr(index_module, "_load_page", lambda *args: loaded.append(args[1]) or load(*args))
    clip = Clip(index, np.arange(2405, 2420, 4), len(data))
    assert clip.decoded_frames <= 20 and clip.spans[:, 1].sum() < len(data) / 50 and sum(loaded) < 1100


def test_ten_seconds_with_sound_take_little_room():
    assert len(index_of(encode("mp4", "libx264", frames=300, sound=True)).stored) < 700


@pytest.mark.parametrize("kind", ["h264.mp4", "hevc.mp4", "mpeg4.avi"])
def test_frames_that_nothing_needs_are_not_decoded(kind, monkeypatch):
    from feedline_server.data.formats.video import clips

    index, sent, real = index_of(video(kind)), [], clips.packet_of
    monkeypatch.setattr(clips, "packet_of", lambda data, number: sent.append(number) or real(data, number))
    decoded(index, video(kind), [8])
    assert 0 < len(sent) < max(sent)


@pytest.mark.parametrize("kind", ["h264.mp4", "vp9.webm", "h264.ts"])
def test_other_bytes_are_noticed(kind):
    data = bytearray(video(kind))
    with av.open(io.BytesIO(data)) as container:
        at = data.index(bytes(next(container.demux()))[-12:])
    data[at] ^= 1
    with pytest.raises(ChangedError):
        decoded(index_of(video(kind)), bytes(data), [0])


@pytest.mark.parametrize("kind", ["h264.mp4", "fragmented.mp4", "h264.mkv", "av1.webm", "mpeg4.avi", "faststart"])
def test_a_cut_file_is_refused(kind, tmp_path):
    is_copied = kind == "faststart"
    data = remux(video("h264.mp4"), tmp_path / "a.mp4", "mp4", movflags=kind) if is_copied else video(kind)
    for size in range(0, len(data) * 9 // 10, len(data) // 23):
        with pytest.raises(VideoError):
            index_of(data[:size])


@pytest.mark.parametrize("kind", ["h264.mp4", "h264.mkv", "variable_rate.mkv", "hevc.mp4", "av1.webm", "mpeg4.avi"])
def test_damage_to_the_frames_gives_no_patched_or_shifted_ones(kind):
    data, rng = video(kind), random.Random(0)
    with av.open(io.BytesIO(data)) as container:
        places = [packet.pos for packet in container.demux() if packet.size]
    for at in [places[0], *rng.sample(places[:-12], 10)]:
        damaged = data[: at - 2] + bytes(150) + data[at + 148 :]
        with pytest.raises(VideoError):
            index = index_of(damaged)
            decoded(index, damaged, range(index.frames))


@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{path}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile {name}\n",
    ],
)
def test_a_playlist_reaches_no_other_file(text, tmp_path, monkeypatch):
    (path := tmp_path / "real.ts").write_bytes(video("h264.ts"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(VideoError, match="not a video"):
        index_of(text.format(path=path, name=path.name).encode())


def test_sound_alone_is_no_video():
    with pytest.raises(VideoError, match="no video stream"):
        index_of(remux(video("with_sound.mp4"), io.BytesIO(), "mp4", kind="audio"))


@pytest.mark.parametrize(
    ("limit", "message"), [("MOST_PIXELS", "64x48 pixels"), ("MOST_FRAMES", "more than 30 frames")]
)
@pytest.mark.parametrize("kind", ["h264.mp4", "vp9.webm"])
def test_limits_are_named(kind, limit, message, monkeypatch):
    monkeypatch.setattr(scan_module, limit, 30)
    with pytest.raises(VideoError, match=message):
        index_of(video(kind))
