import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_every_part_gives_its_librarys_results_and_has_a_gain(data_root):
    brief = ["--samples", "4", "--rounds", "1", "--seconds", "0", "--threads", "2"]
    command = [sys.executable, ROOT / "benchmarks/libraries.py", data_root / "train", *brief]
    printed = subprocess.check_output(command, text=True)
    parts = re.findall(r"^\| ([\w.]+)[^|]* \| [^|]+ \| [\w.]+ \| [^|]+ \| \d+\.\d+ \|", printed, re.MULTILINE)
    assert list(dict.fromkeys(parts)) == ["PNG", "JPEG", "FFT", "WAV", "FLAC", "Tar", "CRC", "tf.Example", "Parquet"]
