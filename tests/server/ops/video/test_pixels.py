"""From decoded frames on: their conversion, and the operators that follow it."""

import functools
import io
import itertools

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline._core.order import Rows
from feedline._graph.nodes import add_node
from feedline_server.cli.doctor.kernels import FAMILIES, difference_from_cpu
from feedline_server.data.storage.roots import Roots
from feedline_server.engine import local
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.engine.device import Gpu
from tests.server.ops.video.videos import H264, IS_X86, VP9, encode, plain, write
from tests.support import assert_same, outputs_of, source


@pytest.fixture(autouse=True)
def av():
    return pytest.importorskip("av")


@functools.cache
def awkward():
    """Larger than a tile and no multiple of one, turned every way, and in each form that planes are kept in."""
    shared = {"frames": 3, "size": (150, 74)}
    fields = {"codec": "mpeg2video", "options": {"flags": "+ildct+ilme"}, "frames": 3}
    return [
        *(encode("mp4", **H264, **shared, rotation=turn) for turn in (0, 90, 180, -90)),
        encode("mp4", **H264, **shared, pixels="yuv422p", rotation=90),
        encode("mp4", **H264, **shared, pixels="yuv420p10le", rotation=-90),
        encode("mp4", **VP9, frames=3, size=(131, 70), rotation=180),
        encode("mp4", **VP9, frames=3, size=(70, 67)),
        encode("mkv", **fields, size=(80, 72)),
        encode("mkv", **fields, size=(80, 70)),  # whose fields have odd heights
    ]


def decoded(files, **arguments):
    return fn.decoders.video(source([np.frombuffer(file, np.uint8) for file in files]), **arguments)


def anywhere():
    return {"crop_pos_x": fn.random.uniform(range=(0, 1)), "crop_pos_y": fn.random.uniform(range=(0, 1))}


def noise_video(av, pixels, tags):
    """A frame of every kind of value for each matrix and range."""
    random, file = np.random.default_rng(0), io.BytesIO()
    with av.open(file, "w", "ivf") as container:
        stream = container.add_stream("libvpx-vp9", 25, width=64, height=32, pix_fmt=pixels)
        for number, (matrix, full) in enumerate(tags):
            encoder = av.CodecContext.create("libvpx-vp9", "w")
            encoder.width, encoder.height, encoder.pix_fmt, encoder.framerate = 64, 32, pixels, 25
            encoder.colorspace, encoder.color_range, encoder.options = matrix, 1 + full, {"lossless": "1"}
            frame = av.VideoFrame(64, 32, pixels)
            frame.pts, frame.colorspace, frame.color_range = number, matrix, 1 + full
            for plane in frame.planes:
                plane.update(random.bytes(plane.buffer_size))
            for packet in encoder.encode(frame) + encoder.encode():
                packet.stream = stream
                container.mux(packet)
    return file.getvalue()


def test_each_frames_own_matrix_and_range_give_pyavs_pixels(av, device):
    tags = list(itertools.product([1, 2, 5, 6, 7, 9], [False, True]))
    files = [noise_video(av, pixels, tags) for pixels in ("yuv420p", "yuv422p")]
    files += [encode("mp4", **H264, frames=2, matrix=4, full=full) for full in (False, True)]  # which VP9 lacks
    frames = [list(av.open(io.BytesIO(file)).decode(video=0)) for file in files]
    assert [(frame.colorspace, frame.color_range == 2) for frame in frames[0]] == tags
    want = [np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in own]) for own in frames]
    assert_same(list(outputs_of(device, decoded(files), len(files))[0]), want, atol=0 if IS_X86 else 3)


def test_whole_frames_stand_upright_and_may_repeat_or_be_padding(device):
    clips = decoded(awkward(), frames=[2, 7, 0, 2], fill_value=[9, 0, 255])
    want = [plain(file)[0][[2, 0, 0, 2]] for file in awkward()]
    for clip in want:
        clip[1] = [9, 0, 255]
    assert_same(list(outputs_of(device, clips, len(want))[0]), want)


@pytest.mark.parametrize("normalized", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_floats(tmp_path, device, normalized):
    paths = write(tmp_path, {f"{number}.mp4": file for number, file in enumerate(awkward()[5:7])})
    clips = fn.readers.video(filenames=paths, sequence_length=3, dtype=types.FLOAT, normalized=normalized)
    want = [plain(file)[0] / np.float32(255 if normalized else 1) for file in awkward()[5:7]]
    assert_same(list(outputs_of(device, clips, 2)[0]), want)


CHAINS = [
    lambda x: fn.crop(x, crop=(21, 33), **anywhere()),
    lambda x: fn.crop(fn.flip(x, vertical=1), crop=(90, 30), out_of_bounds_policy="pad", **anywhere()),
    lambda x: fn.crop(fn.crop(x, crop=(300, 300), out_of_bounds_policy="pad"), crop=(9, 9), crop_pos_x=0),
    lambda x: fn.random_resized_crop(fn.flip(x, vertical=fn.random.coin_flip()), size=12, random_area=[0.02, 0.3]),
    lambda x: fn.crop(fn.resize(x, resize_shorter=40, interp_type=types.INTERP_LANCZOS3), crop=(5, 5), **anywhere()),
    lambda x: fn.resize(fn.flip(fn.crop(x, crop=(31, 45), **anywhere())), size=[9, 14]),
    lambda x: fn.resize(x, size=[6, 6], roi_start=[-30, 190], roi_end=[-20, 170], interp_type=types.INTERP_LANCZOS3),
    lambda x: fn.resize_crop_mirror(x, size=[200, 300], crop=(7, 7), interp_type=types.INTERP_NN, **anywhere()),
]


def test_only_what_a_chain_reads_is_converted_and_no_byte_changes(device, monkeypatch):
    files = [awkward()[number] for number in (0, 1, 2, 3, 4, 5, 6, 8)]
    results = tuple(chain(decoded(files, frames=[1, 5], fill_value=77)) for chain in CHAINS)
    fused = [list(output) for output in outputs_of(device, results, len(files))]
    monkeypatch.setattr(local, "Program", functools.partial(Program, fuse=False))
    for got, want in zip(fused, outputs_of(device, results, len(files)), strict=True):
        assert_same(got, list(want))


def test_frames_that_go_elsewhere_too_stay_whole():
    clips = decoded(awkward()[:2])
    crops, whole, shapes = outputs_of(
        "cpu", (fn.crop(clips, crop=(8, 8), crop_pos_x=0, crop_pos_y=0), clips, clips.shape()), 2
    )
    want = [plain(file)[0] for file in awkward()[:2]]
    assert_same([*whole, *crops], [*want, *(clip[:, :8, :8] for clip in want)])
    assert [tuple(shape) for shape in shapes] == [clip.shape for clip in want]


def test_a_video_may_be_decoded_in_a_branch_and_read_on_the_host(device):
    files, chosen = awkward()[:3], source([np.array(flag) for flag in (True, False, True)])
    encoded = source([np.frombuffer(file, np.uint8) for file in files])
    one, other = add_node("conditional.split", [encoded], {"predicate": chosen})
    corner = fn.crop(fn.decoders.video(one), crop=(4, 6), crop_pos_x=1, crop_pos_y=1)
    clips = add_node("conditional.merge", [corner, fn.decoders.video(other)], {"predicate": chosen})
    level = fn.crop(fn.decoders.video(encoded, frames=[0]), crop=(1, 1), crop_pos_x=0, crop_pos_y=0)
    got, levels = outputs_of(device, (clips, fn.random.uniform(values=fn.reshape(level, shape=[3]))), 3)
    want = [plain(file)[0] for file in files]
    assert_same(list(got), [want[0][:, -4:, -6:], want[1], want[2][:, -4:, -6:]])
    assert all(value in clip[0, 0, 0] for value, clip in zip(levels, want, strict=True))


def test_a_crop_that_does_not_fit_names_its_operator_and_the_video(tmp_path):
    clips = fn.readers.video(filenames=write(tmp_path, {"small.mp4": "h264.mp4"}), sequence_length=2)
    with pytest.raises(feedline.DataError, match=r"crop.*small\.mp4.*a 50x50 window does not fit a 48x64 image"):
        outputs_of("cpu", fn.crop(clips, crop=(50, 50)), 1)


@pytest.mark.parametrize("reader", [fn.readers.video, functools.partial(fn.readers.video_resize, size=[48, 64])])
def test_a_gpu_gets_the_planes_of_the_crop_and_then_takes_two_steps(tmp_path, reader):
    clips = reader(filenames=write(tmp_path, {"a.mp4": "h264.mp4"}), sequence_length=4)
    clips = fn.flip(fn.crop(clips, crop=(16, 32), crop_pos_x=0, crop_pos_y=0), horizontal=fn.random.coin_flip())
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(fn.crop_mirror_normalize(clips, output_layout="CFHW", std=[57.0]))
    list_dataset(graph := CheckedGraph(pipeline.to_dict()), Roots([]))
    batch = Engine(None, threads=1).prepare(Program(graph, on_gpu=True), task_for([Rows(0, 0, 0, 2)]))
    convert, chain = batch.steps
    assert chain.op.node.op.endswith("crop+flip+crop_mirror_normalize")
    (uploaded,) = (batch.values[name] for name in convert.op.node.inputs)
    height, width = (16, 32) if reader is fn.readers.video else (24, 48)  # a filter reaches further
    assert uploaded.nbytes == 2 * 4 * (32 + height * width * 3 // 2)


def test_one_draw_serves_all_frames_of_a_clip(tmp_path, device):
    (path,) = write(tmp_path, {"still.mkv": encode("mkv", "ffv1", frames=1)})

    def clips():
        return fn.experimental.readers.video(filenames=6 * [path], sequence_length=3, pad_mode="edge")

    def between(low, high):
        return fn.random.uniform(range=(low, high))

    results = (
        fn.crop(clips(), crop=(20, 20), **anywhere()),
        fn.flip(clips(), horizontal=fn.random.coin_flip(), vertical=fn.random.coin_flip()),
        fn.random_resized_crop(clips(), size=16),
        fn.resize_crop_mirror(clips(), resize_shorter=between(24, 40), crop=(20, 20), **anywhere()),
        fn.color_twist(clips(), hue=between(-90, 90), saturation=between(0, 2)),
        fn.hsv(clips(), hue=between(-90, 90)),
        fn.brightness_contrast(clips(), brightness=between(0.5, 1.5), contrast=between(0.5, 1.5)),
    )
    for output in outputs_of(device, results, 6):
        found = np.array(list(output))
        assert found.shape[1] == 3 and (found == found[:, :1]).all() and (found != found[0]).any()


@pytest.mark.parametrize("device", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_the_doctors_videos(device):
    assert difference_from_cpu(Gpu(0), FAMILIES["video"]) == 0
