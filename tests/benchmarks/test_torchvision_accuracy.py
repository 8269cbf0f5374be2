import re
import runpy

import pytest

from tests.support import ROOT


@pytest.mark.torchvision
def test_every_recipe_is_within_a_level_and_dalis_operators_are_not(data_root, capsys):
    main = runpy.run_path(str(ROOT / "benchmarks/torchvision_accuracy.py"))["main"]
    main([str(data_root / "train"), "--resize", "64", "--crop", "56", "--most", "12"])
    worst = re.findall(r"^\| bi.+? \| [\d.]+ \| ([\d.]+) \|", capsys.readouterr().out, re.MULTILINE)
    assert [float(mean) < 1 for mean in worst] == [True] * 6 + [False] * 2
