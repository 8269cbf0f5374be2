"""Programs that run in Python environments other than the tests' own."""

import os
import subprocess
import tomllib
from pathlib import Path

import numpy as np

from tests.support import ROOT

PROJECT, CLIENT = (tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "client"))


def run(*command, cwd, status=0):
    """Returns all that the command has written. Only the environment's own packages are in its reach."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def first_batches(python, url, transport, pipelines, folder):
    """By each pipeline's name, the arrays that a loader under this interpreter gets first."""
    for name, pipeline in pipelines.items():
        pipeline.serialize(filename=folder / f"{name}.json")
    program = Path(__file__).parent / "trainers/first_batches.py"
    run(python, program, url, transport, *(folder / f"{name}.json" for name in pipelines), cwd=folder)
    batches = {}
    for name in pipelines:
        with np.load(folder / f"{name}.npz") as arrays:
            batches[name] = list(arrays.values())
    return batches
