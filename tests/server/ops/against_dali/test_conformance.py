import json

import numpy as np
import pytest

import feedline
from feedline import fn, math, types
from tests.support import DATA, outputs_of

FOLDER = DATA / "conformance"
CASES = [case for file in sorted(FOLDER.glob("*.json")) for case in json.loads(file.read_text())]


def evaluate(case, arrays, device):
    scope = {"fn": fn, "types": types, "math": math, "np": np}
    for number, spec in enumerate(case["inputs"]):
        samples = [arrays[key] for key in spec["samples"]]
        node = fn.external_source(lambda samples=samples: samples, layout=spec["layout"])
        scope[f"x{number}"] = node if device == "cpu" or spec.get("cpu") else node.gpu()
    return outputs_of(device, eval(case["expr"], scope), case["batch_size"])


def test_no_case_is_left_out():
    assert len(CASES) == 527


@pytest.mark.many_kernels
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_case(case, device):
    with np.load(FOLDER / f"{case['id'].partition('-')[0]}.npz") as file:
        arrays = {key: file[key] for part in case["inputs"] + case.get("outputs", []) for key in part["samples"]}
    if case.get("error"):
        with pytest.raises(feedline.FeedlineError):
            evaluate(case, arrays, device)
        return
    for got, want in zip(evaluate(case, arrays, device), case["outputs"], strict=True):
        assert got.layout() == want["layout"]
        for sample, key in zip(got, want["samples"], strict=True):
            assert (sample.dtype.name, sample.shape) == (want["dtype"], arrays[key].shape)
            if case["atol"] or case["rtol"]:
                np.testing.assert_allclose(sample.astype(float), arrays[key].astype(float), case["rtol"], case["atol"])
            else:
                np.testing.assert_array_equal(sample, arrays[key])
