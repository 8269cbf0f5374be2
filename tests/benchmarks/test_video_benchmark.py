import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_every_part_has_its_figures(tmp_path):
    # More clips than are prefetched before the clock starts.
    tiny = ["--videos=2", "--frames=61", "--longer=2", "--clips=12", "--listed=4", "--batch-size=1", "--only=shm"]
    command = [sys.executable, ROOT / "benchmarks/video.py", tmp_path, *tiny, "--rounds=1", "--seconds=0", "--alone"]
    printed = subprocess.check_output(command, text=True)
    rows = re.findall(r"^\| ([^|]+) \| [1-9]", printed, re.MULTILINE)
    assert rows == ["Feedline over shm", "2 s", "4 s", "4"]
