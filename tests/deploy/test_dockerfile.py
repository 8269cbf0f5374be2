"""deploy/Dockerfile: its locks, its context, and what its instructions install."""

import json
import re
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.containers import CACHE, USER, run
from tests.deploy.dockerfile import build, context_of, stages
from tests.deploy.tools import tool
from tests.harness.environments import PROJECT
from tests.support import ROOT

EXTRAS = ["s3", "gcs", "parquet", "coco", "lmdb", "postgres", "tokenizers", "video"]
LOCKS = ROOT / "deploy/locks"
BASE_PYTHON = re.fullmatch(r"python:(3\.\d+)-slim-\w+", stages()["cpu"][0])[1]


def pins(text):
    """Each package's versions. There are several where they depend on Python's."""
    found = {}
    for line in text.splitlines():
        if not line.startswith("#"):
            pin = re.fullmatch(r"([\w.-]+)==([\w.]+)( ; .*)?", line)
            assert pin, f"not a plain pin: {line}"
            found.setdefault(canonicalize_name(pin[1]), set()).add(pin[2])
    return found


def locked(name):
    return pins((LOCKS / f"{name}.lock").read_text())


def declared(name):
    if name == "build":
        return PROJECT["build-system"]["requires"]
    extras = [PROJECT["project"]["optional-dependencies"][extra] for extra in EXTRAS + ["cuda13"] * (name == "cuda")]
    return [line for lines in (PROJECT["project"]["dependencies"], *extras) for line in lines]


@pytest.mark.parametrize("name", ["build", "cpu", "cuda"])
def test_a_lock_agrees_with_the_project_and_with_the_versions_that_are_tested(name):
    image, tested = locked(name), pins((ROOT / "requirements.lock").read_text())
    for requirement in map(Requirement, declared(name)):
        versions = image.get(canonicalize_name(requirement.name))
        assert versions and all(version in requirement.specifier for version in versions), "Run scripts/lock."
    assert all(image[package] == tested[package] for package in image.keys() & tested.keys()), "Run scripts/lock."
    assert not image.keys() & {"pytest", "moto", "torch", "mypy"}
    assert "://" not in (LOCKS / f"{name}.lock").read_text()


def test_the_cuda_target_adds_only_its_lock_and_the_drivers_variables():
    assert locked("cpu").items() < locked("cuda").items()
    (cpu_base, cpu), (cuda_base, cuda) = stages()["cpu"], stages()["cuda"]
    assert cpu_base == cuda_base and [step for step in cuda if step in cpu] == cpu
    *installing, (word, variables) = [step for step in cuda if step not in cpu]
    assert installing == [(word, rest.replace("cpu.lock", "cuda.lock")) for word, rest in cpu if "cpu.lock" in rest]
    assert word == "ENV" and "CAPABILITIES=compute" in variables and "VISIBLE_DEVICES" not in variables


def test_the_context_leaves_out_what_else_lies_in_a_checkout(tmp_path):
    wanted = ["README.md", "client/feedline/__init__.py", "deploy/locks/cpu.lock", "server/feedline_server/ops/a.cu"]
    others = [".env", ".git/HEAD", ".venv/bin/python", "data/0.jpg", "feedline.key", "server/ops/__pycache__/a.nbi"]
    for path in wanted + others:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    assert context_of(tmp_path) == wanted


@pytest.mark.deploy
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_cuda_lock_is_complete_and_has_wheels(machine):
    """From the index's metadata, since the wheels are over a gigabyte."""
    command = [tool("uv"), "pip", "compile", "-", "--constraint", LOCKS / "cuda.lock", "--only-binary", ":all:"]
    command += ["--python", sys.executable, "--python-version", BASE_PYTHON, "--no-annotate", "--quiet"]
    command += ["--python-platform", f"{machine}-manylinux_2_36"]
    needed = pins(subprocess.check_output(command, input="\n".join(declared("cuda")), text=True))
    lock = locked("cuda")
    assert {"cupy-cuda13x", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"} < needed.keys()
    assert all(versions <= lock.get(package, set()) for package, versions in needed.items())


@pytest.mark.deploy
def test_the_image_holds_the_locked_packages_and_no_others(cpu_image):
    listed = json.loads(run(cpu_image, ["pip", "list", "--format", "json"]))
    installed = {canonicalize_name(package["name"]): package["version"] for package in listed}
    lock = locked("cpu")
    assert {"feedline"} <= installed.keys() - lock.keys() <= {"feedline", "pip", "setuptools"}
    assert all(version in lock[name] for name, version in installed.items() if name in lock)
    extras = "av, gcsfs, lmdb, psycopg, pyarrow.parquet, pycocotools.mask, s3fs, soundfile, tokenizers"
    run(cpu_image, ["python", "-c", f"import {extras}"])


@pytest.mark.deploy
def test_the_user_is_not_root_and_owns_the_folders_for_volumes(cpu_image):
    assert cpu_image.entrypoint == ["feedline"]
    assert run(cpu_image, ["id"]).startswith(f"uid={USER}(feedline) gid={USER}(feedline)")
    for folder in (CACHE, "/var/lib/feedline", "/run/feedline", "/data"):
        assert run(cpu_image, ["stat", "--format", "%u:%g", folder]) == f"{USER}:{USER}\n"
        assert not list((cpu_image.root / folder[1:]).iterdir())
    assert "Read-only file system" in run(cpu_image, ["touch", "/opt/feedline/file"], status=1)
    caches = [cpu_image.environment[name] for name in ("HOME", "NUMBA_CACHE_DIR", "CUPY_CACHE_DIR")]
    assert all(folder.startswith(CACHE) for folder in caches)


@pytest.mark.deploy
def test_it_makes_batches_on_a_read_only_root_with_a_writable_cache(cpu_image, kernel_cache):
    command = [*cpu_image.entrypoint, "demo", "--seconds", 0]
    said = run(cpu_image, command, mounts=[(kernel_cache, CACHE, True)])
    assert re.search(r"Transport +shm.*\(64, 3, 224, 224\).*\d images/s", said, re.S)
    assert list(kernel_cache.glob("numba/*/*.nbc"))


@pytest.mark.deploy
def test_the_example_trainers_image_has_the_client_and_no_server(tmp_path):
    image = build("trainer", tmp_path, leave_out=["pip install torch"])  # which is gigabytes
    assert run(image, ["id"]).startswith(f"uid={USER}(feedline) gid={USER}(feedline)")
    assert "only its client is installed" in run(image, ["feedline"], status=1)
    assert (image.root / "opt/examples/train_pytorch.py").is_file()
    assert image.environment["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64"
