"""Feedline as a user gets it: installed into a new environment, and run outside the checkout."""

import json
import re
import shutil
import sys

import pytest

import feedline
from feedline import fn, pipeline_def
from tests.harness.environments import CLIENT, PROJECT, first_batches, run
from tests.support import ROOT, assert_same

INSTALL = ["-m", "pip", "install", "--quiet", "--constraint", ROOT / "requirements.lock"]
NEEDS_THE_SERVER = "needs Feedline's server, and only its client is installed. Run `pip install .` in the root"
RUNS_IN_PROCESS = """
import feedline
pipeline = feedline.Pipeline(1)
pipeline.set_outputs(feedline.fn.random.uniform())
for call in pipeline.build, pipeline.run, pipeline.epoch_size:
    try:
        call()
    except feedline.StateError as error:
        print(error)
"""
SYSTEM_MODULES = ["errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "time"]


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


def assert_only_the_client_is_installed(prefix):
    python = prefix / "bin/python"
    run(python, "-m", "pip", "check", cwd=prefix)
    (about,) = prefix.glob("lib/*/site-packages/feedline-*.dist-info")
    assert about.name == f"feedline-{feedline.__version__}+client.dist-info"
    assert (about / "licenses/LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()
    assert NEEDS_THE_SERVER in run(prefix / "bin/feedline", "serve", cwd=prefix, status=1)
    assert run(python, "-c", RUNS_IN_PROCESS, cwd=prefix).count(NEEDS_THE_SERVER) == 3


@pipeline_def(batch_size=8, seed=7)
def labels_and_numbers(data_root):
    _, labels = fn.readers.file(file_root=data_root / "train", random_shuffle=True)
    return labels, fn.random.uniform(shape=[1000])


def assert_a_loader_reads(prefix, service, transport):
    pipeline = labels_and_numbers(service.data_root)
    got = first_batches(prefix / "bin/python", service.url, transport, {"installed": pipeline}, prefix)
    assert_same(got["installed"], [output.as_array() for output in pipeline.run()])


def test_the_client_and_the_whole_project_are_declared_alike():
    client, whole = CLIENT["project"], PROJECT["project"]
    assert all(client[key] == whole[key] for key in ("name", "license", "requires-python"))
    assert CLIENT["build-system"] == PROJECT["build-system"]
    assert (ROOT / "client/LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


@pytest.mark.slow
def test_the_client_installs_alone_from_its_folder(prefix, service):
    """At the lowest versions that it allows, which are not all the whole project's."""
    lowest = [line.replace(">=", "==") for line in CLIENT["project"]["dependencies"]]
    run(sys.executable, "-m", "venv", prefix, cwd=ROOT)
    run(prefix / "bin/python", "-m", "pip", "install", "--quiet", "./client", *lowest, cwd=ROOT)
    assert_only_the_client_is_installed(prefix)
    listed = json.loads(run(prefix / "bin/python", "-m", "pip", "list", "--format", "json", cwd=prefix))
    assert not {"fastapi", "numba", "pillow", "typer"} & {package["name"].lower() for package in listed}
    assert_a_loader_reads(prefix, service, "grpc")


@pytest.mark.slow
def test_from_git_the_client_and_the_whole_project_replace_each_other(prefix, service):
    python, url = prefix / "bin/python", f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", prefix, cwd=ROOT)
    run(python, *INSTALL, f"{url}#subdirectory=client", cwd=prefix)
    assert_only_the_client_is_installed(prefix)
    assert_a_loader_reads(prefix, service, "shm")

    run(python, *INSTALL, url, cwd=prefix)
    assert_the_demo_runs(prefix)

    run(python, *INSTALL, f"{url}#subdirectory=client", cwd=prefix)
    assert_only_the_client_is_installed(prefix)

    run(python, "-m", "pip", "uninstall", "--yes", "feedline", cwd=prefix)
    assert not [*prefix.glob("bin/feedline"), *prefix.glob("lib/*/site-packages/feedline*/**/*.py")]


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
    except AssertionError:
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
