"""The video readers, in-process."""

import io

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline_server.data.formats.video import catalogue
from feedline_server.data.formats.video.catalogue import Catalogue
from feedline_server.data.listing.comparison import have_one_layout
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from tests.server.ops.video.videos import KINDS, decoded, encode, plain, remux, video, write
from tests.support import DATA, assert_same, outputs_of, pipeline_of

NUMBERED = {"enable_frame_num": "sequence", "name": "reader"}


@pytest.fixture(autouse=True)
def _pyav():
    pytest.importorskip("av")


@pytest.fixture
def path(tmp_path):
    """40 frames, at 25 a second."""
    return write(tmp_path, {"a.mp4": "h264.mp4"})[0]


def epochs(outputs, count=1, seed=0):
    """For each output, the samples of whole epochs."""
    pipeline = feedline.Pipeline(1, seed=seed)
    pipeline.set_outputs(*outputs)
    pipeline.build()
    batches = [[one.at(0).copy() for one in pipeline.run()] for _ in range(count * pipeline.epoch_size("reader"))]
    return list(zip(*batches, strict=True))


def numbers(reader=fn.readers.video, count=1, **arguments):
    return np.array(epochs(reader(**NUMBERED, **arguments), count)[-1]).tolist()


def listed(root, earlier, **arguments):
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(*fn.readers.video(file_root=root, **arguments))
    return list_dataset(CheckedGraph(pipeline.to_dict()), Roots([]), earlier=earlier)[0]


def test_shuffled_clips_of_every_kind_are_exact(tmp_path, device):
    paths, kinds = write(tmp_path, {kind: kind for kind in KINDS}), list(KINDS)
    outputs = fn.readers.video(
        filenames=paths,
        labels=[],
        sequence_length=4,
        stride=3,
        clips_per_video=2,
        random_shuffle=True,
        enable_timestamps=True,
        **NUMBERED,
    )
    clips, labels, frames, times = (list(one) for one in outputs_of(device, tuple(outputs), 2 * len(kinds)))
    assert sorted(int(label[0]) for label in labels) == sorted(2 * [*range(len(kinds))])
    for clip, (label,), own, seconds in zip(clips, labels, frames, times, strict=True):
        pixels, all_times = plain(video(kinds[label]))
        assert np.diff(own).tolist() == [3, 3, 3]
        np.testing.assert_array_equal(clip, pixels[own], kinds[label], strict=True)
        np.testing.assert_allclose(seconds, all_times[own], atol=1e-9)


def test_steps_and_padding(path):
    assert numbers(filenames=path, sequence_length=2, stride=13) == [[0, 13], [26, 39]]
    assert numbers(filenames=path, sequence_length=3, stride=10, step=15) == [[0, 10, 20], [15, 25, 35]]
    reader = fn.readers.video(
        filenames=path, sequence_length=3, stride=10, step=12, pad_sequences=True, enable_timestamps=True, **NUMBERED
    )
    clips, frames, times = epochs(reader)
    assert np.array(frames).tolist() == [[0, 10, 20], [12, 22, 32], [24, 34, -1], [36, -1, -1]]
    assert times[2].tolist() == [0.96, 1.36, -1] and clips[2][1].any() and not clips[2][2].any()
    _, first = epochs(fn.readers.video(filenames=path, sequence_length=20, enable_frame_num=True, name="reader"))
    assert np.array(first).tolist() == [[0], [20]]


def test_the_experimental_reader_pads_and_spreads(path):
    reader, common = fn.experimental.readers.video, {"filenames": path, "sequence_length": 4}
    assert numbers(reader, **common, uniform_sample=True) == [[0, 13, 26, 39]]
    assert numbers(reader, **common, stride=6, pad_mode="reflect") == [[0, 6, 12, 18], [24, 30, 36, 36]]
    clips, _ = epochs(reader(**common, stride=20, pad_mode="constant", fill_value=[1, 2, 3], **NUMBERED))
    assert (clips[0][2:] == [1, 2, 3]).all()


def test_starts_are_drawn_anew_each_epoch_from_all_that_fit(path):
    drawn = {"filenames": path, "sequence_length": 2, "stride": 35, "clips_per_video": 8}
    starts = [first for first, _ in numbers(count=4, **drawn)]
    assert set(starts) == set(range(5)) and starts[:8] != starts[8:16]
    assert starts[:8] == [3, 2, 2, 1, 4, 4, 3, 3]  # checkpoints rely on these
    assert numbers(**drawn, seed=5) != numbers(**drawn)


def test_fps_takes_the_frame_on_show(tmp_path, path):
    assert numbers(filenames=path, sequence_length=4, fps=5) == [[0, 5, 10, 15], [20, 25, 30, 35]]
    assert numbers(filenames=path, sequence_length=4, fps=50, step=76) == [[0, 0, 1, 1], [38, 38, 39, 39]]
    _, times = plain(video("variable_rate.mkv"))
    found = numbers(filenames=write(tmp_path, {"v.mkv": "variable_rate.mkv"}), sequence_length=1, fps=10)
    assert len(found) > 35 and found == [[(times <= n / 10 + 1e-6).sum() - 1] for n in range(len(found))]


@pytest.mark.parametrize(
    ("text", "arguments", "frames"),
    [
        ("a.mp4 3 0.2 0.4", {}, range(5, 10)),
        ("a.mp4 3 0.21 0.41", {}, range(6, 10)),
        ("a.mp4 3 0.21 0.41", {"file_list_include_preceding_frame": True}, range(5, 11)),
        ("a.mp4 3 1.4", {}, range(35, 40)),
        ("a.mp4 3 -0.2 99", {}, range(35, 40)),
        ("a.mp4 3 -8 -2\na.mp4 3 1 3\na.mp4 3 4 4", {"file_list_frame_num": True}, [*range(32, 38), 1, 2]),
        ('\ufeffpath,label,start,end\r\n\r\n"a.mp4",3,0.2,0.4\r\n', {}, range(5, 10)),
        ("end_time,video,note,start_time,label\n0.4,a.mp4,x,0.2,3\n0.08,a.mp4,,,3", {}, [*range(5, 10), 0, 1]),
        ("video,label,duration\na.mp4,3,1.6", {"step": 30}, [0, 30]),
        ("take 2 3", {"step": 30}, [0, 30]),
        ("take 2\t3\t0.2\t0.4", {}, range(5, 10)),
        ("a.mp4 3 0.4 1", {"fps": 5}, [10, 15, 20]),
    ],
)
def test_lists_with_starts_and_ends(tmp_path, text, arguments, frames):
    write(tmp_path, {"a.mp4": "h264.mp4", "take 2": "h264.mp4", "list.txt": text.encode()})
    _, labels, found = epochs(
        fn.readers.video(file_list=tmp_path / "list.txt", sequence_length=1, **arguments, **NUMBERED)
    )
    assert np.ravel(found).tolist() == list(frames) and set(np.ravel(labels)) == {3}


def test_a_lists_paths_may_start_at_the_working_folder(tmp_path, monkeypatch):
    write(tmp_path, {"clips/a.mp4": "h264.mp4", "lists/train.txt": b"clips/a.mp4 0\n"})
    monkeypatch.chdir(tmp_path)
    assert numbers(file_list="lists/train.txt", sequence_length=1, step=30) == [[0], [30]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("id,frames,label\na.mp4,40,2", "name one column 'path'"), ("path;label;end\na.mp4;0;1,5", "12.5, not '1,5'")],
)
def test_a_list_that_could_be_misread_is_refused(tmp_path, text, message):
    write(tmp_path, {"a.mp4": "h264.mp4", "list.csv": text.encode()})
    with pytest.raises(feedline.DataError, match=message):
        numbers(file_list=tmp_path / "list.csv", sequence_length=1)


def test_short_videos_are_counted_and_bad_ones_named(tmp_path, caplog):
    files = {"a/1.mp4": "h264.mp4", "a/short.MP4": video("h264.mp4", 9), "a/notes.txt": b"", "b/empty.mp4": b""}
    write(tmp_path, files)
    with pytest.raises(feedline.DataError, match=r"sample 1 \(b/empty.mp4\): the file is empty"):
        numbers(file_root=tmp_path, sequence_length=30)
    assert "too short for a clip are left out (1): a/short.MP4" in caplog.text and "1 x .txt" in caplog.text
    assert "bad samples (1), such as b/empty.mp4: the file is empty" in caplog.text
    padded = numbers(file_root=tmp_path / "a", sequence_length=12, clips_per_video=1, pad_sequences=True)
    assert padded[1] == [*range(9), -1, -1, -1]
    with pytest.raises(feedline.DataError, match="the longest has 40"):
        numbers(file_root=tmp_path, sequence_length=41)
    with pytest.raises(feedline.DataError, match=r"none of the 1 videos can be read\. empty.mp4: the file is empty"):
        numbers(file_root=tmp_path / "b", sequence_length=1)


def test_choosing_keeps_each_clip_with_its_video(tmp_path):
    files = {f"{n}.mp4": video("h264.mp4", 12, seed=n) for n in range(6)}
    common = {"filenames": write(tmp_path, files), "labels": [], "sequence_length": 4, **NUMBERED}
    clips, labels, frames = epochs(fn.readers.video(**common, indices=[16, 0, 16]))
    assert np.ravel(labels).tolist() == [5, 0, 5] and frames[0].tolist() == [4, 5, 6, 7]
    np.testing.assert_array_equal(clips[2], plain(files["5.mp4"])[0][4:8])
    common = {"file_root": tmp_path, "sequence_length": 4, "name": "reader"}
    sides = [
        epochs([fn.get_property(fn.readers.video(**common, split=part)[0], key="source_info")])
        for part in ((0, 0.5), (0.5, 1))
    ]
    one, other = ([name.tobytes() for name in side[0]] for side in sides)
    assert len(one + other) == 18 and not set(one) & set(other)


def test_types_and_colour_spaces(path):
    want = plain(video("h264.mp4"))[0][:2]
    common = {"filenames": path, "sequence_length": 2}
    floats, unit, ycbcr = outputs_of(
        "cpu",
        (
            fn.readers.video(**common, dtype=types.FLOAT),
            fn.readers.video(**common, dtype=types.FLOAT, normalized=True),
            fn.readers.video(**common, image_type=types.YCbCr),
        ),
        1,
    )
    assert_same([floats.at(0), unit.at(0)], [np.float32(want), want / np.float32(255)])
    luma = 16 + want @ [65.481, 128.553, 24.966] / 255
    assert np.abs(ycbcr.at(0)[..., 0] - luma).mean() < 2 and ycbcr.layout() == "FHWC"


def test_resizing_is_that_of_resize_alone_and_in_a_mix(path, device):
    common, side = {"filenames": path, "labels": [7], "sequence_length": 3}, fn.random.uniform(range=(20, 30))
    resized, label = fn.readers.video_resize(**common, resize_shorter=side)
    want = fn.resize(fn.readers.video(**common)[0], resize_shorter=side)
    got, want, labels = outputs_of(device, (resized, want, label), 2)
    assert_same(list(got), list(want))
    assert got.at(0).shape != got.at(1).shape and labels.at(0) == 7
    mixed, _ = fn.readers.mix([fn.readers.video_resize(**common, size=[20, 24], limit=1) for _ in range(2)])
    (want,) = outputs_of("cpu", fn.resize(fn.readers.video(**common)[0], size=[20, 24]), 1)
    assert_same(list(outputs_of(device, mixed, 2)[0]), 2 * list(want))


def test_one_draw_crops_and_flips_a_whole_clip(tmp_path, device):
    (path,) = write(tmp_path, {"still.mkv": encode("mkv", "ffv1", frames=1)})
    clips = fn.experimental.readers.video(filenames=4 * [path], sequence_length=3, pad_mode="edge")
    clips = fn.crop_mirror_normalize(
        fn.random_resized_crop(clips, size=16), mirror=fn.random.coin_flip(), output_layout="FCHW"
    )
    found = np.array(list(outputs_of(device, clips, 4)[0]))
    assert found.shape == (4, 3, 3, 16, 16) and (found == found[:, :1]).all() and (found[0] != found[1]).any()


def test_a_listing_takes_under_a_kilobyte_for_ten_seconds(tmp_path):
    data = encode("mp4", "libx264", frames=300, size=(96, 64), sound=True)
    write(tmp_path, {f"{n:04}.mp4": data for n in range(8)})
    listing = listed(tmp_path, [], sequence_length=16, stride=4)
    assert listing.nbytes < 8 * 1000 and len(dump_snapshot([listing])) < 8 * 1000


def test_a_stored_listing_still_gives_its_clips():
    """It was made of this folder, with these arguments."""
    root, arguments = DATA / "stored/video-1", {"sequence_length": 3, "stride": 4}
    (stored,) = load_snapshot((root / "snapshot.npz").read_bytes())
    graph = CheckedGraph(pipeline_of(fn.readers.video(file_root=root / "videos", **arguments)[0], 1).to_dict())
    graph.learn([stored])
    assert have_one_layout(stored, listed(root / "videos", [], **arguments)) and len(stored) == 6
    for entry, start in zip(stored.packing.file, stored.columns["starts"], strict=True):
        data, frames = (root / "videos" / stored.files.name(entry)).read_bytes(), start + np.array([0, 4, 8])
        np.testing.assert_array_equal(decoded(Catalogue(stored).index(entry), data, frames), plain(data)[0][frames])


def test_listing_again_scans_only_what_has_changed(tmp_path, monkeypatch):
    write(tmp_path, {f"{n}.mp4": video("h264.mp4", 12, seed=n) for n in range(6)})
    first, scanned, real = listed(tmp_path, [], sequence_length=4), [], catalogue.scan
    monkeypatch.setattr(catalogue, "_SCANNED_AGAIN", 1)
    monkeypatch.setattr(catalogue, "scan", lambda file, size: scanned.append(file.getvalue()) or real(file, size))
    write(tmp_path, {"3.mp4": "vp9.mp4", "7.mp4": "hevc.mp4"})
    again = listed(tmp_path, [first], sequence_length=3)
    assert sorted(scanned) == sorted([video("h264.mp4", 12, seed=0), video("vp9.mp4"), video("hevc.mp4")])
    assert dump_snapshot([again]) == dump_snapshot([listed(tmp_path, [], sequence_length=3)])


def test_large_files_are_listed_alike(tmp_path, monkeypatch):
    write(tmp_path, {kind: kind for kind in ("h264.mp4", "variable_rate.mkv", "packed.avi")})
    whole = listed(tmp_path, None, sequence_length=3)
    monkeypatch.setattr(catalogue, "_READ_WHOLE", 0)
    assert dump_snapshot([listed(tmp_path, None, sequence_length=3)]) == dump_snapshot([whole])


def test_times_that_would_give_endless_clips_make_a_bad_sample(tmp_path):
    def late(number, packet):
        packet.pts = packet.dts = packet.pts + 10**10 * (number == 39)

    write(tmp_path, {"a.webm": "vp9.webm", "b.webm": remux(video("vp9.webm"), io.BytesIO(), "webm", edit=late)})
    listing = listed(tmp_path, None, sequence_length=8, fps=5)
    assert len(listing) == 2 and "b.webm: it lasts 10," in listing.warnings[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing says what to read"),
        ({"filenames": "a", "file_root": "b"}, "exclude each other"),
        ({"filenames": "a", "labels": [1, 2]}, "'labels' has 2 items"),
        ({"filenames": "a", "step": 2, "clips_per_video": 1}, "exclude each other"),
        ({"filenames": "a", "sequence_length": 70000}, "from 1 to 65536"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        numbers(**{"sequence_length": 1} | arguments)
