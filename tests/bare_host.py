"""A Python that has only what a bare GPU host needs for `scripts/bench-gpu`, and no installation of Feedline."""

import importlib.metadata
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

# Besides Feedline's own dependencies and CuPy. docs/reference/performance.md has the same list.
PACKAGES = [
    "cuda-bindings",
    "hypothesis",
    "jax",
    "psutil",
    "pyarrow",
    "pycocotools",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "scipy",
    "torch",
]
_FOR_THE_EMULATION = ["nvidia-cuda-nvrtc"]


def bare_python(folder):
    """A new environment in `folder`, with links to those packages of this one. Returns its interpreter."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    own = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for distribution in _with_their_needs([*own, *PACKAGES, *_FOR_THE_EMULATION]):
        # Several distributions fill these folders, so each brings only its own part.
        tops = {file.parts[: 2 if file.parts[0] in ("cuda", "google", "nvidia") else 1] for file in distribution.files}
        for parts in tops:
            if parts[0] != ".." and not (link := site.joinpath(*parts)).exists():
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(distribution.locate_file(Path(*parts)))
    return folder / "bin/python"


def _with_their_needs(requirements):
    found = {}
    while requirements:
        requirement = Requirement(requirements.pop())
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            found[name] = importlib.metadata.distribution(name)
            requirements += found[name].requires or []
    return found.values()
