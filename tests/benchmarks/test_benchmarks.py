import os
import re
import runpy
import subprocess
import sys

import pytest

from tests.support import ROOT

WAYS = ["over shm", "over tcp", "in-process"]
RECIPE_WAYS = ["over shm, first epoch", "over shm", "over tcp", "over grpc", "in-process"]


@pytest.mark.many_kernels
def test_the_operator_table_has_a_time_for_every_row(device, capsys):
    table = runpy.run_path(str(ROOT / "benchmarks/operator_table.py"))
    small = ["--shrink", "32", "--batch-size", "2", "--rounds", "1", "--seconds", "0", "--alone"]
    table["main"](["--device", "cpu" if device == "cpu" else "gpu", *small])
    lines = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]
    assert [cells[0].removeprefix("| ") for cells in lines] == [row.name for row in table["ROWS"]]
    assert all(float(cells[1]) > 0 for cells in lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "ways"),
    [
        ("recipe.py", RECIPE_WAYS),
        ("recipe.py --rand-augment", RECIPE_WAYS),
        ("small_samples.py", [*WAYS, *WAYS, "in-process"]),
    ],
)
def test_a_race_has_a_rate_for_every_contender(call, ways, data_root):
    script, *flags = call.split()
    brief = ["--batch-size", "8", "--rounds", "1", "--seconds", "0", "--cores", "1", "--alone"]
    folder = [data_root / "train"] * (script == "recipe.py")
    command = [sys.executable, ROOT / "benchmarks" / script, *folder, *flags, *brief]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "1 cores" in printed
    assert re.findall(r"^\| Feedline (.+?) \| [1-9]", printed, re.MULTILINE) == ways


def test_the_charts_show_their_tables():
    page = (ROOT / "docs/reference/performance.md").read_text(encoding="utf-8")
    charts = runpy.run_path(str(ROOT / "tools/draw_charts.py"))["charts"](page)
    assert len(charts) == page.count("](charts/") > 0
    stored = {
        f"charts/{path.name}": path.read_text(encoding="utf-8") for path in (ROOT / "docs/reference/charts").iterdir()
    }
    assert stored == charts, "run tools/draw_charts.py"


def test_the_accuracy_report(device, data_root, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(data_root / "train"), "--device", "cpu" if device == "cpu" else "gpu"])
    runpy.run_path(str(ROOT / "benchmarks/accuracy.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].endswith(": 53") and lines[2].endswith(": 0")


def test_the_checks_benchmark_has_each_kind_with_and_without_sums(tmp_path, capsys):
    runpy.run_path(str(ROOT / "benchmarks/checks.py"))["main"]([str(tmp_path), "--files", "3", "--members", "2"])
    rows = re.findall(r": (\d+) samples.+? \| (\w+) \|", capsys.readouterr().out)
    assert rows == [(count, summed) for count in ("3", "2", "10") for summed in ("Nothing", "All")]


@pytest.mark.slow
def test_the_listing_benchmark_has_both_sizes_of_each_kind(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/listing.py", tmp_path, "--samples", "3000", "--alone"]
    printed = subprocess.run(
        [*command, "--kinds", "table", "tars"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    rows = re.findall(r"^\| (\w+) \| ([\d,]+) \| .+? \| (\d+) \|", printed, re.MULTILINE)
    assert [row[:2] for row in rows] == [(kind, size) for kind in ("table", "tars") for size in ("300", "3,000")]
    assert all(int(nbytes) < 150 for *_, nbytes in rows)


@pytest.mark.slow
def test_the_first_batch_is_timed():
    """With the tests' own cache, since an empty one would compile the recipe once more."""
    measure = runpy.run_path(str(ROOT / "benchmarks/first_batch.py"))["measure"]
    assert min(measure(os.environ.get("NUMBA_CACHE_DIR", ""))) > 0


@pytest.mark.dali
def test_the_table_of_ported_programs_has_figures_for_the_chosen_rows():
    brief = ["--only", "mxnet, 6 kB", "--batch-size", "4", "--rounds", "1", "--seconds", "0"]
    command = [sys.executable, ROOT / "benchmarks/ported.py", *brief]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines()[3:]]
    assert [cells[0] for cells in rows] == ["readers.mxnet, 6 kB", "get_property beside readers.mxnet, 6 kB"]
    assert all(len(cells) == 6 and float(cells[2]) > 0 and float(cells[3]) > 0 for cells in rows)
