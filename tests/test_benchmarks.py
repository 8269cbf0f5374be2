import runpy

import pytest

from tests.support import ROOT


@pytest.mark.many_kernels
def test_the_operator_table_has_a_time_for_every_row(device, capsys):
    table = runpy.run_path(str(ROOT / "benchmarks/operator_table.py"))
    small = ["--shrink", "32", "--batch-size", "2", "--rounds", "1", "--seconds", "0", "--alone"]
    table["main"](["--device", "cpu" if device == "cpu" else "gpu", *small])
    lines = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]
    assert [cells[0].removeprefix("| ") for cells in lines] == [row.name for row in table["ROWS"]]
    assert all(float(cells[1]) > 0 for cells in lines)
