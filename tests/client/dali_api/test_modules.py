"""DALI's module paths."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
import torch

import feedline
from feedline._porting.modules import _MODULES
from tests.support import outputs_of, source

GROUPS = ["fn.experimental.decoders", "fn.experimental.inputs", "fn.io.file", "ops.experimental.readers", "ops.io.file"]


@pytest.mark.parametrize(
    "path", [pytest.param(path, marks=[pytest.mark.frameworks] * ("jax" in path)) for path in _MODULES]
)
def test_a_module_imports_and_what_it_lacks_is_refused_when_used(path):
    module = importlib.import_module(f"feedline.{path}".rstrip("."))
    for offer in _MODULES[path].offers.split():
        assert getattr(module, offer.partition("=")[0].rpartition(":")[2])
    for name in _MODULES[path].lacks.replace("*", "anything").split():
        with pytest.raises(feedline.ArgumentError, match=rf"test_modules.py:\d+: DALI has {path}.{name}, but .*\. \w"):
            getattr(module, name)(1, key=2)


def test_a_fresh_process_finds_modules_by_import_and_by_attribute():
    imports = "; ".join(f"import feedline.{path}" for path in GROUPS)
    code = f"import feedline as dali; dali.data_node.DataNode, dali.pipeline.experimental.pipeline_def; {imports}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_class_that_is_lacking_can_be_derived_from():
    from feedline.plugin.paddle import DALIGenericIterator

    class Own(DALIGenericIterator):
        def __init__(self):
            pytest.fail("it was made")

    with pytest.raises(feedline.ArgumentError, match=r"plugin\.paddle\.DALIGenericIterator.*loader"):
        Own()


def test_an_import_of_a_lacking_function_says_so_and_other_names_fail_as_usual():
    with pytest.raises(ImportError, match=r"'fn\.optical_flow'\. DALI has it"):
        from feedline.fn import optical_flow  # noqa: F401
    for path in ("nothing", "ops.nothing", "fn.nothing", "pipeline.nothing", "math.nothing"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(f"feedline.{path}")
    assert not hasattr(feedline, "nothing")


def test_a_function_on_pytorchs_tensors():
    from feedline.plugin.pytorch.fn import torch_python_function

    from feedline.plugin.pytorch import TorchPythonFunction

    data = source(np.array([[1, 2], [3, 4]]))
    flipped = torch_python_function(data, function=lambda sample: sample.flip(0))
    totals = TorchPythonFunction(lambda batch: list(torch.stack(batch).cumsum(0)), batch_processing=True)(data)
    got = [output.as_array().tolist() for output in outputs_of("cpu", (flipped, totals), 2)]
    assert got == [[[2, 1], [4, 3]], [[1, 2], [4, 6]]]


def test_results_as_pytorchs_tensors():
    from feedline.plugin.pytorch.torch_utils import to_torch_tensor

    from feedline.plugin.pytorch import to_torch_type

    (output,) = outputs_of("cpu", (source(np.array([[1, 2], [3, 4]], np.int16)) + np.int16(1),), 2)
    shared, copied = to_torch_tensor(output[1], copy=False), to_torch_tensor(output, copy=True)
    assert shared.dtype == to_torch_type[output.dtype] == to_torch_type[output[1].dtype] == torch.int16
    shared.zero_()
    assert (output.as_array().tolist(), copied.tolist()) == ([[2, 3], [0, 0]], [[2, 3], [4, 5]])
    with pytest.raises(feedline.ArgumentError, match="takes a pipeline's output"):
        to_torch_tensor([1], copy=True)


@pytest.mark.dali
def test_dali_has_no_other_groups_or_classes():
    importlib.import_module("nvidia.dali")
    for name, theirs in list(sys.modules.items()):
        if name.startswith(("nvidia.dali.fn", "nvidia.dali.ops")) and "._" not in name and "hidden" not in name:
            ours = importlib.import_module(name.replace("nvidia.dali", "feedline"))
            wanted = {key for key, value in vars(theirs).items() if key[0] != "_" and hasattr(value, "schema_name")}
            assert wanted <= set(dir(ours)), name
