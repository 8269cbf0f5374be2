import pytest

import feedline
from tests.server.ops.readers.formats.written import png, read, write_videos


def test_sequences_stay_within_their_folders(tmp_path, caplog):
    root = write_videos(tmp_path, a=7, b=2, c=3)
    (tmp_path / "a" / "notes.txt").touch()
    (frames,) = read(lambda fn: fn.readers.sequence(file_root=root, sequence_length=2, step=3, stride=2), 4)
    assert [one[:, 0, 0, 0].tolist() for one in frames] == [[0, 2], [3, 5], [9, 11], [0, 2]]
    assert frames[0].shape == (2, 4, 6, 3)
    assert "too few frames for a sequence are left out: b" in caplog.text and "1 x .txt" in caplog.text
    with pytest.raises(feedline.DataError, match=r"spans 8 frames, and no folder in .* has more than 7 images"):
        read(lambda fn: fn.sequence_reader(file_root=root, sequence_length=8), 1)


@pytest.mark.parametrize("contents, message", [(png(0, height=5), r"it has the shape \[5, 6, 3\]"), (b"no", "")])
def test_a_bad_frame_is_named(tmp_path, contents, message):
    root = write_videos(tmp_path, a=5)
    (tmp_path / "a" / "04.png").write_bytes(contents)
    with pytest.raises(feedline.DataError, match=rf"2 \(the sequence from a/02.png\): the frame a/04.png: {message}"):
        read(lambda fn: fn.readers.sequence(file_root=root, sequence_length=3), 3)
