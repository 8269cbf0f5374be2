"""Which frames DALI gives. On the CPU it decodes only VP9 and two more, and only in its experimental reader."""

import numpy as np
import pytest

import feedline
from tests.server.ops.readers.formats import written
from tests.server.ops.video.videos import plain, video, write
from tests.support import assert_same

pytestmark = pytest.mark.dali

PADDED = [{"stride": 3, "step": 11, "pad_mode": mode} for mode in ("constant", "edge", "symmetric", "reflect")]
ROUNDINGS = [{"file_list_rounding": way} for way in ("start_down_end_up", "start_up_end_down", "all_up", "all_down")]


def compare(graph, count):
    (ours, *our_rest), (theirs, *their_rest) = written.read(graph, count), written.read_with_dali(graph, count)
    for one, other in zip(our_rest, their_rest, strict=True):
        assert_same(one, other, atol=1e-9)
    # DALI interpolates the chroma. The next frame would be three times as far off.
    assert all(a.shape == b.shape and np.abs(a.astype(int) - b).mean() < 7 for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("bounds", "arguments"),
    [
        *(("", one) for one in [{}, {"stride": 3, "step": 4}, {"uniform_sample": True}, *PADDED]),
        *(("0.21 0.61", {"step": 1} | one) for one in ROUNDINGS),
        *(("5.5 -20.5", {"step": 1, "file_list_format": "frames"} | one) for one in ROUNDINGS),
        *(("4 30", {"file_list_format": "frames"} | one) for one in PADDED),
    ],
)
def test_the_reader(tmp_path, bounds, arguments):
    (path,) = write(tmp_path, {"a.mp4": "vp9.mp4"})
    (listed,) = write(tmp_path, {"list.txt": f"{path} 3 {bounds}\n".encode()})
    outputs = {"enable_frame_num": "sequence", "enable_timestamps": True}
    compare(lambda fn: fn.experimental.readers.video(file_list=listed, sequence_length=6, **outputs, **arguments), 12)


def test_a_pipeline_that_dali_has_serialized_for_its_gpu_readers(tmp_path):
    from nvidia import dali

    common = {"device": "gpu", "filenames": write(tmp_path, {"a.mp4": "h264.mp4"}), "sequence_length": 2, "stride": 5}
    with dali.Pipeline(2, 1, None) as pipeline:
        outputs = dali.fn.readers.video(**common, labels=[], enable_frame_num=True, enable_timestamps=True)
        pipeline.set_outputs(*outputs, dali.fn.readers.video_resize(**common, size=[8, 6], enable_frame_num=False))
    clips, *rest, resized = (one.as_cpu().at(1) for one in feedline.Pipeline.deserialize(pipeline.serialize()).run())
    np.testing.assert_array_equal(clips, plain(video("h264.mp4"))[0][[10, 15]])
    assert [one.tolist() for one in rest] == [[0], [10], [0.4, 0.6]] and resized.shape == (2, 8, 6, 3)


@pytest.mark.parametrize("mode", ["none", "constant", "edge", "symmetric", "reflect"])
def test_the_decoder(tmp_path, mode):
    paths = write(tmp_path, {"a.webm": video("vp9.webm")})
    arguments = {"start_frame": 31, "stride": 3, "pad_mode": mode, "fill_value": [1, 100, 200]}
    for length in ({"sequence_length": 20}, {"end_frame": 45}, {}):
        compare(lambda fn, more=length: fn.decoders.video(fn.readers.file(files=paths)[0], **arguments, **more), 1)
