"""A file with damaged tables, against the sound file that it was."""

import contextlib
import io

import numpy as np
import pytest

from feedline_server.data.formats.video.library import VideoError
from feedline_server.data.formats.video.scan import scan, skim
from tests.server.ops.video.videos import decoded, plain, remux, video

av = pytest.importorskip("av")


def index_of(data, skims=False):
    return ((skims and skim(io.BytesIO(data), len(data))) or scan(io.BytesIO(data), len(data)))[0]


def changed(data, box, at, change):
    """`at` counts 32-bit words from the box's name."""
    at = data.index(box, data.index(b"moov")) + 4 * at
    return data[:at] + (change(int.from_bytes(data[at : at + 4])) % 2**32).to_bytes(4) + data[at + 4 :]


def assert_true_or_refused(data, sound, skims=False, frames=range(0, 40, 3)):
    pixels, _ = plain(sound)
    with contextlib.suppress(VideoError):
        index = index_of(data, skims)
        assert index.frames == len(pixels)
        for frame in filter(lambda frame: frame < len(pixels), frames):
            with contextlib.suppress(VideoError):
                np.testing.assert_array_equal(decoded(index, data, [frame])[0], pixels[frame])


@pytest.mark.parametrize("damaged", ["sound", "frame"])
def test_the_frames_after_which_a_plain_decode_stops_are_true(damaged):
    sound, count = video("with_sound.mp4"), 0
    with av.open(io.BytesIO(sound)) as container:
        starts = [packet.pos for packet in container.demux(video=0)]
    at = sound.rindex(b"stco") + 16 if damaged == "sound" else starts[5]
    data = sound[:at] + b"\x7f" + sound[at + 1 :]
    with av.open(io.BytesIO(data)) as container, contextlib.suppress(av.FFmpegError):
        for _ in container.decode(video=0):
            count += 1
    index, (pixels, times) = index_of(data), plain(sound)
    frames = np.arange(0 if damaged == "sound" else 12, 40)
    assert count < 40 and index.frames == 40
    np.testing.assert_array_equal(decoded(index, data, frames), pixels[frames])
    np.testing.assert_allclose(index.seconds(frames), times[frames], atol=1e-9)


@pytest.mark.parametrize("skims", [False, True])
@pytest.mark.parametrize("kind", ["h264.mp4", "hevc.mp4", "mpeg4.mp4", "edit_list.mp4", "variable_rate.mp4"])
def test_a_frame_whose_time_has_moved_renumbers_no_others(kind, skims):
    for row in (1, 2, 7, 12):
        for ticks in (1300, 1 << 15, -(1 << 24)):
            data = changed(video(kind), b"ctts", 4 + 2 * row, ticks.__add__)
            assert_true_or_refused(data, video(kind), skims)


def test_nor_does_the_last_but_one():
    sound = video("h264.mp4", 30)
    with pytest.raises(VideoError, match="out of order"):
        index_of(changed(sound, b"ctts", 50, (1024).__add__))


@pytest.mark.parametrize("format", ["matroska", "flv"])
def test_nor_does_it_in_other_containers(format):
    def later(number, packet):
        packet.pts += 1300 * (number == 3)

    with pytest.raises(VideoError, match="out of order"):
        index_of(remux(video("h264.mp4"), io.BytesIO(), format, edit=later))


@pytest.mark.parametrize("skims", [False, True])
@pytest.mark.parametrize(
    ("kind", "box", "at", "change", "message"),
    [
        ("vp9.mp4", b"stts", 4, lambda step: step + 64, "do not fit its duration"),
        ("h264.mp4", b"ctts", 4, lambda offset: offset - 2**24, "do not fit its duration"),
        ("mpeg4.mp4", b"ctts", 3, lambda count: count + 2, "out of order"),
        ("h264.mp4", b"stsz", 3, lambda count: count - 4, "cannot be found"),
        ("h264.mp4", b"stsz", 30, lambda size: size + 2**31, "cannot be found"),
        ("with_sound.mp4", b"stco", 8, lambda start: start - 1200, "overlap"),
        ("h264.mp4", b"ctts", 0, lambda name: name + 1, "'ctts' box"),
        ("h264.mp4", b"mdhd", 0, lambda name: name + 128, "'mdhd' box"),
        ("edit_list.mp4", b"elst", 0, lambda name: name + 1, "'elst' box"),
        ("fragmented.mp4", b"moof", 0, lambda name: name + 1, "cannot be found"),
        ("fragmented.mp4", b"moof", 0, lambda name: name + 128, "cannot be found"),
        ("fragmented.mp4", b"traf", 0, lambda name: name + 1, "cannot be found"),
    ],
)
def test_tables_that_contradict_each_other_are_refused(kind, box, at, change, message, skims):
    with pytest.raises(VideoError, match=message):
        index_of(changed(video(kind), box, at, change), skims)


def test_misplaced_packets_are_not_taken_for_frames():
    sound = video("vp9.mp4")
    for packet in (1, 5, 15):
        for more in (4, 64, -8):
            assert_true_or_refused(changed(sound, b"stsz", 4 + packet, more.__add__), sound, frames=range(40))


def test_odd_times_in_the_right_order_are_kept():
    def later(number, packet):
        packet.pts += 5000 * (packet.pts >= 7 * 512)

    data = remux(video("h264.mp4"), io.BytesIO(), "mp4", edit=later)
    index, (pixels, times) = index_of(data), plain(data)
    assert skim(io.BytesIO(data), len(data)) is None
    np.testing.assert_array_equal(decoded(index, data, range(index.frames)), pixels)
    np.testing.assert_allclose(index.seconds(np.arange(index.frames)), times, atol=1e-9)
