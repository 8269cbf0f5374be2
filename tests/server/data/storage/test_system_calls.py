"""The native loop that asks about a folder's files, against the Python that stands behind it."""

import os

import numpy as np

from feedline_server.data.listing import folder_files
from feedline_server.data.listing.snapshot import dump_snapshot
from feedline_server.data.storage import entries, system_calls
from tests.server.ops.readers.files import listing_of, write


def test_it_lists_what_python_does_and_leaves_only_unusual_files_to_that(tmp_path, monkeypatch):
    plain = [*(f"a/{number}.jpg" for number in range(9)), "é/ü.JPG", os.fsdecode(b"\xff/\xfe.png")]
    for number, name in enumerate([*plain, "a/4.txt"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(number))
    os.utime(tmp_path / "a/1.jpg", ns=(0, -(10**18)))
    (tmp_path / "a/5link.jpg").symlink_to("8.jpg")
    asked, real = [], entries._status_on_disk
    monkeypatch.setattr(entries, "_status_on_disk", lambda *given: asked.append(given[2][given[3]]) or real(*given))
    monkeypatch.setattr(folder_files, "_RUN", 4)
    natively = listing_of(tmp_path, file_root=".", checksums=False)
    assert asked == ["5link.jpg"]
    assert list(map(natively.name, range(len(natively)))) == sorted([*plain, "a/5link.jpg"])
    assert natively.sizes.tolist() == [0, 1, 2, 3, 4, 5, 8, 6, 7, 8, 9, 10] and natively.inodes.all()
    monkeypatch.setattr(system_calls, "_FSTATAT", 0)
    assert dump_snapshot([listing_of(tmp_path, file_root=".", checksums=False)]) == dump_snapshot([natively])


def test_what_is_gone_or_no_regular_file_is_left_alone(tmp_path):
    os.mkfifo(write(tmp_path, "file") / "pipe")
    for folder, sizes in ((tmp_path, [-1, -1, 4]), (tmp_path / "gone", [-1, -1, -1])):
        system_calls.fill_statuses(statuses := np.full((3, 4), -1), str(folder), b"x/gone\0x/pipe\0x/file\0", 2)
        assert statuses[:, 0].tolist() == sizes
