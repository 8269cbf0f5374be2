import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.dali
def test_every_contender_has_a_ratio_to_dali():
    brief = ["--clips", "4", "--longest", "1", "--batch-size", "4", "--rounds", "1", "--seconds", "0"]
    printed = subprocess.check_output([sys.executable, ROOT / "benchmarks/speech.py", *brief], text=True)
    rows = re.findall(r"^\| ([^|]+) \| [1-9][^|]* \| [^|]+ \| \d+\.\d+ \|", printed, re.MULTILINE)
    assert rows == ["Feedline over shm", "Feedline over tcp", "Feedline in-process", "DALI"]
