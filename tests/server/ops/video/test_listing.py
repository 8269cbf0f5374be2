"""How little a listing of videos reads, and that no file ends it."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import io
import os
import struct
import sys
import time

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline_server.data.formats.video import catalogue, clips
from feedline_server.data.formats.video import scan as scan_module
from feedline_server.data.formats.video.library import VideoError
from feedline_server.data.formats.video.scan import scan, skim
from feedline_server.data.listing.comparison import contents_digest, is_unchanged
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.memory.batch_limit import BatchLimit
from feedline_server.graph import hangs
from feedline_server.ops.video import decoder
from tests.harness.service import Service, indices
from tests.harness.stores import no_cloud, store  # noqa: F401
from tests.server.ops.video.videos import H264, HEVC, KINDS, decoded, encode, plain, remux, video, write
from tests.support import outputs_of, source

pytest.importorskip("av")

# A worker whose FFmpeg crashes on a video of 13 frames, and stays in native code for hours on one of 14.
FAULTY_WORKER = """
import ctypes, hashlib
from feedline_server import cli
from feedline_server.data.formats.video import catalogue, scan

def track_of(stream, *others, real=scan._track_of):
    if stream.frames == 13:
        ctypes.string_at(0)
    if stream.frames == 14:
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, 1 << 12)
    return real(stream, *others)

scan._track_of, catalogue._READ_WHOLE = track_of, 0
cli.main()
"""


def reading(batch_size=1, **arguments):
    pipeline = feedline.Pipeline(batch_size, seed=1, prefetch_queue_depth=1, exec_async=False, exec_pipelined=False)
    pipeline.set_outputs(*fn.readers.video(**arguments, enable_frame_num=True))
    return pipeline


def listed(pipeline, earlier=()):
    return list_dataset(CheckedGraph(pipeline.to_dict()), Roots([]), earlier=earlier)


def frames_of(data, tmp_path):
    """Each read alone, from a listing without checksums."""
    pipeline = reading(len(plain(data)[0]), filenames=write(tmp_path, {"a": data}), sequence_length=1, checksums=False)
    return pipeline.run()[0].as_array()[:, 0]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.endswith(".mp4")])
def test_the_tables_of_an_mp4_file_give_exact_frames(kind):
    data = video(kind)
    found, (pixels, times) = skim(io.BytesIO(data), len(data)), plain(data)
    assert (found is None) == (kind in ("fragmented.mp4", "intra_refresh.mp4", "interlaced.mp4"))
    if found:
        np.testing.assert_allclose(found[0].seconds(np.arange(found[0].frames)), times, atol=1e-9)
        for frames in ([9], [11], [13, 21], [len(times) - 1]):
            np.testing.assert_array_equal(decoded(found[0], data, frames), pixels[frames])


@pytest.mark.parametrize("kind", ["h264.mp4", "hevc.mp4", "mpeg4.mp4"])
def test_frames_that_nothing_needs_are_skipped_then_too(kind, monkeypatch):
    (index, _), sent, real = skim(io.BytesIO(video(kind)), len(video(kind))), [], clips.packet_of
    monkeypatch.setattr(clips, "packet_of", lambda data, number: sent.append(number) or real(data, number))
    decoded(index, video(kind), [8])
    assert 0 < len(sent) < max(sent)


@pytest.mark.parametrize("kind", ["open_gop.mp4", "hevc.mp4"])
def test_false_key_frames_in_the_tables_do_no_harm(kind, tmp_path):
    def late_keys(number, packet):
        packet.is_keyframe |= number > 24

    data = remux(video(kind), io.BytesIO(), "mp4", edit=late_keys)
    assert skim(io.BytesIO(data), len(data))
    np.testing.assert_array_equal(frames_of(data, tmp_path), plain(data)[0])


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_buckets_frames_are_not_read_and_a_change_is_noticed(store, scheme):
    data = video("h264.mp4")
    end = data.index(b"moov") - 4
    start = data.index(b"mdat") - 4
    data = data[:start] + struct.pack(">I", end - start + 2**21) + data[start + 4 : end] + bytes(2**21) + data[end:]
    arguments = {"file_root": store.put({"a/0.mp4": data}, scheme), "sequence_length": 4}
    before = listed(reading(**arguments))
    ranges = [request.headers["Range"][6:].split("-") for request in store.requests if request.key == "a/0.mp4"]
    assert len(ranges) <= 3 and sum(int(last) - int(first) for first, last in ranges) < 100_000
    summed = listed(reading(**arguments, checksums=True))
    assert contents_digest(listed(reading(**arguments, checksums=True), before)) == contents_digest(summed)
    pipeline = reading(**arguments)
    np.testing.assert_array_equal(pipeline.run()[0].at(0), plain(data)[0][:4])
    store.objects["a/0.mp4"] = data[: end - 9] + b"?" + data[end - 8 :]
    with pytest.raises(feedline.DataError, match=r"a/0\.mp4 is not the file that was listed"):
        for _ in range(3):  # some were read ahead
            pipeline.run()
    assert not is_unchanged(before, listed(reading(**arguments), before), time.time())


def test_without_checksums_a_file_is_held_to_its_time(tmp_path):
    (path,) = write(tmp_path, {"a.mp4": "h264.mp4"})
    pipeline = reading(filenames=path, sequence_length=4, checksums=False)
    pipeline.run()
    os.utime(path, (1, 1))
    with pytest.raises(feedline.DataError, match="another modification time"):
        for _ in range(3):
            pipeline.run()


@pytest.mark.parametrize(
    ("choice", "most"),
    [({"split": (0, 0.3)}, 25), ({"limit": 7}, 20), ({"indices": [8, 1]}, 20), ({"indices": [-1], "limit": 1}, 50)],
)
def test_videos_that_are_not_chosen_are_not_read(tmp_path, monkeypatch, choice, most):
    write(tmp_path, {f"{n:02}.mp4": video("h264.mp4", 2 if n == 1 else 12) for n in range(50)})
    arguments, scanned, real = {"file_root": tmp_path, "sequence_length": 4}, [], catalogue.scan
    in_step = feedline.Pipeline(1)
    in_step.set_outputs(fn.readers.video(**arguments, **choice)[0], fn.readers.video(**arguments)[0])
    want = contents_digest(listed(in_step)[:1])
    monkeypatch.setattr(catalogue, "scan", lambda *args: scanned.append(1) or real(*args))
    assert contents_digest(listed(reading(**arguments, **choice))) == want and len(scanned) <= most


def test_a_limit_follows_the_order_of_a_lists_lines(tmp_path):
    write(tmp_path, {"a": "h264.mp4", "b": "vp9.mp4", "list": b"a 0 0 1\nb 1 0 1\na 2 0 9\n"})
    pipeline = reading(3, file_list=tmp_path / "list", file_list_frame_num=True, sequence_length=1, limit=3)
    assert pipeline.run()[1].as_array().ravel().tolist() == [0, 1, 2]


def with_edits(data, *parts):
    """Each part is a first frame and a number of frames."""
    at = data.index(b"elst") - 4
    (delay,) = struct.unpack_from(">i", data, at + 20)
    scale = int.from_bytes(data[data.index(b"mvhd") + 16 :][:4])
    rows = [struct.pack(">IiI", scale * count // 25, delay + 512 * first, 1 << 16) for first, count in parts]
    edited = bytearray(data[: at + 12] + len(parts).to_bytes(4) + b"".join(rows) + data[at + 28 :])
    for name in (b"moov", b"trak", b"edts", b"elst"):
        box = edited.index(name) - 4
        edited[box : box + 4] = (int.from_bytes(edited[box : box + 4]) + 12 * (len(parts) - 1)).to_bytes(4)
    return bytes(edited)


@pytest.mark.parametrize("parts", [[(3, 9), (22, 10)], [(25, 10), (2, 15)], [(0, 15), (15, 20)]])
def test_several_edits_are_exact_or_refused(parts, tmp_path):
    closed = HEVC | {"options": HEVC["options"] | {"x265-params": HEVC["options"]["x265-params"] + ":open-gop=0"}}
    for data in (video("h264.mp4"), encode("mp4", **closed), video("vp9.mp4"), video("mpeg4.mp4")):
        data = with_edits(data, *parts)
        np.testing.assert_array_equal(frames_of(data, tmp_path), plain(data)[0])
    for kind in ("hevc.mp4", "open_gop.mp4"):
        with pytest.raises(feedline.DataError, match="joins several parts of a video with open GOPs"):
            frames_of(with_edits(video(kind), *parts), tmp_path)


@pytest.mark.parametrize("format", ["matroska", "mp4"])
def test_cover_art_before_the_video_is_passed_over(format):
    av, file = pytest.importorskip("av"), io.BytesIO()
    with av.open(file, "w", format) as copy:
        sources = [av.open(io.BytesIO(data)) for data in (video("mjpeg.avi", 1), video("h264.mp4"))]
        streams = [copy.add_stream_from_template(one.streams.video[0], opaque=True) for one in sources]
        for one, stream in zip(sources, streams, strict=True):
            for packet in filter(lambda packet: packet.size, one.demux()):
                packet.stream = stream
                copy.mux(packet)
    index, _ = scan(file, len(data := file.getvalue()))
    np.testing.assert_array_equal(decoded(index, data, [0, 30]), plain(video("h264.mp4"))[0][[0, 30]])


def test_an_empty_frame_is_no_key_frame():
    """Xvid marks the one that follows a key frame's B-frames."""

    def as_xvid(number, packet):
        if packet.size < 8:
            packet.update(b"\0\0\1\xb6\x10\x4f")
            packet.is_keyframe = True

    data = remux(video("packed.avi"), io.BytesIO(), "avi", edit=as_xvid)
    index, (pixels, _) = scan(io.BytesIO(data), len(data))[0], plain(data)
    np.testing.assert_array_equal([decoded(index, data, [n])[0] for n in range(index.frames)], pixels)


def test_slow_storage_and_long_files_are_no_hang(tmp_path, monkeypatch):
    class Slow(io.FileIO):
        def readinto(self, buffer):
            time.sleep(waits.pop() if waits else 0)
            return super().readinto(buffer)

    def slowly(stream, real=scan_module.packets_of):
        for packet in real(stream):
            end = time.thread_time() + 0.008
            while time.thread_time() < end:
                pass
            yield packet

    waits, paths = [0.8], write(tmp_path, {"a.mp4": "h264.mp4"})
    monkeypatch.setenv("FEEDLINE_DECODE_SECONDS", "0.15")
    monkeypatch.setattr(hangs, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(catalogue, "_READ_WHOLE", 0)
    monkeypatch.setattr(Roots, "open", lambda self, path: Slow(path))
    monkeypatch.setattr(scan_module, "packets_of", slowly)
    assert len(listed(reading(filenames=paths, sequence_length=4))[0]) == 10 and not waits


def test_a_scan_says_what_memory_it_needs_before_it_decodes(monkeypatch):
    def refuse(nbytes):
        if nbytes >= 640 * 480:
            raise VideoError("no room")

    data = encode("mp4", **H264, frames=1, size=(640, 480))
    monkeypatch.delattr(scan_module, "packet_of")
    with pytest.raises(VideoError, match="no room"):
        scan(io.BytesIO(data), len(data), refuse)


def test_the_decoder_claims_that_memory(monkeypatch):
    claims, real = [], BatchLimit.claim
    data = encode("mp4", "libx264", {"preset": "ultrafast"}, frames=1, size=(640, 480))
    monkeypatch.setattr(decoder, "_FIRST_ROOM", 1000)
    monkeypatch.setattr(BatchLimit, "claim", lambda self, nbytes: claims.append(nbytes) or real(self, nbytes))
    monkeypatch.setattr(scan_module, "packet_of", lambda *args: seen.append(sum(claims)) or clips.packet_of(*args))
    seen, clip = [], fn.decoders.video(source([np.frombuffer(data, np.uint8)]))
    np.testing.assert_array_equal(outputs_of("cpu", clip, 1)[0].at(0), plain(data)[0])
    assert seen[0] > 640 * 480 * 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*videos that cannot be read")
def test_a_file_that_crashes_or_hangs_ffmpeg_is_a_bad_sample(tmp_path):
    lengths = {3: 13, 11: 14, 12: 13}
    write(tmp_path, {f"{n:02}.mp4": video("h264.mp4", lengths.get(n, 12)) for n in range(20)})
    with Service(tmp_path) as service:
        program, limit = [sys.executable, "-c", FAULTY_WORKER], {"FEEDLINE_DECODE_SECONDS": "1"}
        worker = service.add_worker("cpu", program=program, env=limit)
        service.client.register("clips", reading(4, file_root=".", sequence_length=12))
        with service.client.loader("clips", on_error="skip") as loader:
            assert indices(loader) == [n for n in range(20) if n not in lengths]
            reasons = {sample.name: sample.reason for sample in loader.bad_samples}
        assert worker.process.poll() is None
    assert "it hangs the decoder" in reasons.pop("11.mp4") and sorted(reasons) == ["03.mp4", "12.mp4"]
    assert all("kills a process (Segmentation fault)" in reason for reason in reasons.values())
