"""Feedline as a user gets it: installed into a new environment, and run outside the checkout."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

INSTALL = ["-m", "pip", "install", "--quiet", "--constraint", ROOT / "requirements.lock"]
SYSTEM_MODULES = ["errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "time"]


def run(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def prefix(tmp_path):
    yield tmp_path / "environment"
    shutil.rmtree(tmp_path)  # it is large, and pytest would keep it


def assert_the_demo_runs(prefix):
    assert re.search(
        r"Transport +shm\..*images/s", run(prefix / "bin/feedline", "demo", "--seconds", 1, cwd=prefix), re.S
    )
    kernels = {path.name for path in prefix.glob("**/feedline_server/**/*.cu*")}
    assert kernels == {path.name for path in ROOT.glob("server/**/*.cu*")}


@pytest.mark.slow
def test_the_demo_runs_once_installed_from_git(prefix):
    run(sys.executable, "-m", "venv", prefix, cwd=ROOT)
    run(prefix / "bin/python", *INSTALL, f"git+{ROOT.as_uri()}", cwd=prefix)
    assert_the_demo_runs(prefix)


def install_on_conda(wheel, prefix):
    """On conda-forge's newest Python, or on the one before while some dependency has no wheel for the newest."""

    def create(python):
        channel = "--channel", "conda-forge", "--override-channels"
        run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, *channel, python, "pip", cwd=ROOT)

    python = prefix / "bin/python"
    install = python, *INSTALL, "--only-binary", ":all:", wheel
    create("python")
    try:
        run(*install, cwd=prefix)
    except subprocess.CalledProcessError:
        newest = re.search(r"\d+\.\d+", run(python, "--version", cwd=prefix))[0]
        shutil.rmtree(prefix)
        create(f"python<{newest}.0a0")
        run(*install, cwd=prefix)
    print("installed on", run(python, "--version", cwd=prefix))


@pytest.mark.deploy
def test_the_wheel_has_all_it_needs_on_condas_python(prefix):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=prefix.parent)
    install_on_conda(next(prefix.parent.glob("*.whl")), prefix)
    assert_the_demo_runs(prefix)

    # That build leaves out whatever its old headers lack, and the demo does not reach every call.
    sources = "".join(path.read_text() for part in ("client", "server") for path in (ROOT / part).rglob("*.py"))
    used = set(re.findall(rf"\b({'|'.join(SYSTEM_MODULES)})\.(\w+)", sources))
    listing = f"for m in {SYSTEM_MODULES}: print(*(f'{{m}}.{{name}}' for name in dir(__import__(m))))"
    ours, theirs = (
        set(run(each, "-c", listing, cwd=prefix).split()) for each in (sys.executable, prefix / "bin/python")
    )
    assert "os.posix_fallocate" in (needed := set(map(".".join, used)) & ours)
    assert needed - theirs == set()
