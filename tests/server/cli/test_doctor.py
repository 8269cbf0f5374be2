import json
import os
import subprocess

import pytest

from feedline_server.cli.doctor import kernels
from tests.emulation import environment
from tests.harness.service import FEEDLINE
from tests.support import ROOT


def doctor(*options, **variables):
    """The exit status, and each check by its name."""
    command = [*FEEDLINE, "doctor", "--json", "--seconds", "0", "--batch-size", "2", *options]
    result = subprocess.run(command, stdout=subprocess.PIPE, cwd=ROOT, env=os.environ | variables)
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    return result.returncode, {check["name"]: check for check in report["checks"]}


def with_status(checks, status):
    return {name for name, check in checks.items() if check["status"] == status}


def test_a_machine_without_a_gpu_works():
    status, checks = doctor(CUDA_VISIBLE_DEVICES="")
    assert status == 0
    transports = {"transport shm", "transport tcp", "transport grpc"}
    assert with_status(checks, "ok") == {"versions", "worker", "rate", *transports}
    assert checks["rate"]["images_per_second"] > 0 and {"python", "numba"} < checks["versions"]["versions"].keys()


@pytest.mark.slow
def test_what_is_asked_for_or_does_not_work_fails_and_the_rest_goes_on(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from feedline._transport import memfd\nmemfd._libc = None")
    search = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    status, checks = doctor("--device", "gpu", CUDA_VISIBLE_DEVICES="", PYTHONPATH=search)
    assert (status, with_status(checks, "failed")) == (1, {"gpu", "transport shm", "transport tcp"})
    assert "no memfd" in checks["transport shm"]["detail"] and checks["rate"]["transport"] == "grpc"


def test_a_family_that_fails_is_reported_with_its_cause(monkeypatch):
    for name, value in (environment() | {"EMULATED_GPU_ARCHITECTURE": "sm_70"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(kernels, "FAMILIES", ["gather"])
    (finding,) = kernels.check_kernels()
    assert (finding.name, finding.status) == ("kernels gather", "failed") and "NVRTC" in finding.detail
