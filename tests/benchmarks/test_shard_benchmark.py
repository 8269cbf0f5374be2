import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_every_storage_has_a_rate(data_root):
    brief = ["--samples", "16", "--batch-size", "4", "--rounds", "1", "--seconds", "0"]
    command = [sys.executable, ROOT / "benchmarks/shards.py", data_root / "train", *brief]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = re.findall(r"^\| [^|]+ \| ([^|]+) \| [1-9]", printed, re.MULTILINE)
    assert rows == ["Loose files", "Tar shards", "Tar shards, labels as bytes", "TFRecord"] * 2
