import gc
import importlib
import json
from unittest import mock

import pytest

from tests.client.plugin.launching import torchrun
from tests.harness.service import Service

TOKEN = "full-" + "f" * 20


@pytest.fixture(scope="package")
def runs():
    module = importlib.import_module("tests.client.plugin.huggingface.runs")
    gc.freeze()  # each run collects garbage
    return module


@pytest.fixture(scope="package")
def url(data_root):
    with mock.patch.dict("os.environ", FEEDLINE_TOKEN=TOKEN), Service(data_root) as running:
        running.add_worker("cpu", "--allow-code", "--processes", 1)
        yield running.url


@pytest.fixture(scope="package")
def unbroken(runs, url, tmp_path_factory):
    """A run on one rank for each kind of source, with the folder of its checkpoints."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("dataset", "dataloader", "loader")}
    return {kind: runs.train(url, folder, kind) | {"folder": folder} for kind, folder in folders.items()}


@pytest.fixture(scope="package")
def two_ranks(url, unbroken, tmp_path_factory):
    """Both ranks' results of each run, and the folder of their checkpoints."""
    folder = tmp_path_factory.mktemp("two-ranks")
    torchrun(2, "tests/client/plugin/huggingface/two_ranks.py", url, folder, unbroken["dataset"]["folder"])
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))
    return {name: (first[name], second[name]) for name in first} | {"folder": folder}
