"""The GPU tests and benchmarks on a host that has a checkout, a few packages and nothing else."""

import os
import re
import subprocess
import sys

import pytest

from feedline_server.cli.doctor.kernels import FAMILIES
from tests.bare_host import PACKAGES, bare_python
from tests.support import ROOT

# For JAX, which some GPU tests use.
pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return bare_python(tmp_path_factory.mktemp("bare"))


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))}
    result = subprocess.run(command, cwd=ROOT, env=environment | variables, capture_output=True, text=True)
    print(result.stdout, result.stderr)  # shown if the test failed
    return result


def test_every_gpu_test_is_collected(python):
    def collected(interpreter):
        result = run(interpreter, "-m", "pytest", "-m", "gpu", "--collect-only", "-q", PYTHONPATH="client:server")
        assert result.returncode == 0
        return {line for line in result.stdout.splitlines() if "::" in line}

    assert "No module named" in run(python, "-c", "import feedline").stderr
    assert len(everywhere := collected(sys.executable)) > 1000 and collected(python) == everywhere
    assert all(f"`{name}`" in (ROOT / "docs/reference/performance.md").read_text() for name in PACKAGES)


def test_all_parts_run_on_the_emulation(python, data_root):
    command = sys.executable, "-m", "tests.emulation", "scripts/bench-gpu", data_root / "train"
    result = run(*command, PYTHON=python, TINY="1", EMULATED_GPU_UNCHECKED="1")
    assert result.returncode == 0
    steps = re.findall(r"^## (.+)", result.stdout, re.M)
    assert steps[:3] == ["accuracy", "first rate", "doctor"] and {"tests", "speech"} < set(steps)
    assert re.search(r"^round .*", result.stdout, re.M)[0].startswith("round 1, Feedline over cuda: ")
    assert re.findall(r"^ok +kernels (\w+)", result.stdout, re.M) == [name for name in FAMILIES if name != "video"]
    assert re.search(r"^skipped +kernels video", result.stdout, re.M)  # for want of PyAV
    assert "ok       transport cuda" in result.stdout and len(re.findall(r"^\d+ passed", result.stdout, re.M)) == 2


def test_it_goes_on_past_a_failure(tmp_path):
    result = run("scripts/bench-gpu", tmp_path, "smoke", PYTHON="false")
    assert result.returncode == 1
    assert re.findall(r"(\w+)$", result.stdout.partition("## Summary\n\n")[2], re.M) == ["failed"] * 4
