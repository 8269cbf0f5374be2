import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_both_loaders_have_a_rate_and_their_memory(data_root):
    brief = ["--kinds", "images", "--batch-size", "2", "--num-workers", "1", "--rounds", "1", "--seconds", "0"]
    command = [sys.executable, ROOT / "benchmarks/dataloader.py", data_root / "train", *brief]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = re.findall(r"^\| (\w+).*? \| [1-9].* \| \d+ / \d+ \| [\d,]+ \|$", printed, re.MULTILINE)
    assert rows == ["PyTorch", "Feedline"]
