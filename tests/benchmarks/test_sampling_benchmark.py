import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_each_order_has_both_sizes_and_groups_save_padding():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks/sampling.py", "--samples", "20480"], text=True
    )
    rows = re.findall(r"^\| ([^|]+) \| ([\d,]+) \|.* ms \| ([\d.]+)% \|", printed, re.MULTILINE)
    padding = {(order, samples): float(percent) for order, samples, percent in rows}
    for samples in ("2,048", "20,480"):
        assert padding["Groups of 32", samples] < 10 and padding["Shuffled", samples] > 40
