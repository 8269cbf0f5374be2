import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(("script", "rows"), [("wire.py", 6), ("workers.py", 2)])
def test_every_row_has_its_figures(data_root, script, rows):
    own = [data_root / "train" if script == "workers.py" else "--tls"]
    arguments = ["--batch-size", "16", "--rounds", "1", "--seconds", "0.1", *own]
    output = subprocess.check_output([sys.executable, ROOT / "benchmarks" / script, *arguments], text=True)
    table = [line.split("|")[2:-1] for line in output.splitlines() if line.startswith("|")][2:]
    assert len(table) == rows
    assert all(float(cells[0].replace(",", "")) > 0 and float(cells[1].replace(",", "")) > 0 for cells in table)


@pytest.mark.slow
def test_the_failover_benchmark_has_a_row_for_each_fault(data_root):
    arguments = [data_root / "train", "--batch-size", "4", "--rounds", "1", "--transports", "shm"]
    output = subprocess.check_output([sys.executable, ROOT / "benchmarks" / "failover.py", *arguments], text=True)
    after = {row.split("|")[1].split(",")[0].strip(): row.split("|")[3] for row in output.splitlines()[2:]}
    assert list(after) == ["SIGKILL", "SIGSTOP", "SIGTERM"]
    assert all(float(cell.strip(" s")) >= 0 for cell in after.values())
