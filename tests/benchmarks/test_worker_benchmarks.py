"""The benchmarks of a worker run to their end, tiny."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def table_of(request, data_root):
    def run(script, options):
        arguments = [data_root / "train", "--device", request.param, *options.split()]
        command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        assert result.returncode == 0, result.stdout + result.stderr
        rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("| ")]
        return {name: [cell.replace(",", "") for cell in cells] for name, *cells in rows}

    return run


def test_the_host_stage(table_of):
    table = table_of("host_stage.py", "--batch-size 32 --rounds 1 --batches 4")
    assert all(float(cell) > 0 for cell in table["Feedline, host stage and launches"])
    assert all(float(cell) > 0 for cell in table["Feedline, with RandAugment"])


def test_the_neighbour(table_of):
    table = table_of("neighbour.py", "--bursts 1 2 --batch-size 2 --size 32 --rounds 1 --steps 2")
    assert sum(float(cells[-1]) > 0 for name, cells in table.items() if "--burst" in name) == 2


def test_memory_stays_flat_and_within_its_budget(table_of):
    _, early, _, late, highest, budget, _ = map(float, table_of("memory.py", "--batches 1500 --samples 500")["Host"])
    assert 0 < highest <= budget and late - early < budget / 10
