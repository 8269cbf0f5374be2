import os

import pytest

from feedline._transport.memfd import sealed_memfd
from feedline.errors import LimitError


def test_a_segment_keeps_its_size_and_stays_out_of_other_programs():
    with open(sealed_memfd(8192, "the test"), "r+b") as file:
        assert not os.get_inheritable(file.fileno())
        for size in (4096, 16384):
            with pytest.raises(PermissionError):
                file.truncate(size)
        assert os.fstat(file.fileno()).st_blocks * 512 == 8192


def test_a_refusal_gives_the_systems_reason(monkeypatch):
    monkeypatch.setattr("feedline._transport.memfd._MFD_ALLOW_SEALING", 1 << 20)
    with pytest.raises(LimitError, match="the test cannot get 1 bytes of shared memory: Invalid argument"):
        sealed_memfd(1, "the test")
