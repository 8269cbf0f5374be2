"""The README's program, with a GPU worker. TEST_IMAGES may name a folder of photographs to run it on."""

import contextlib
import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest

from tests.emulation import emulated_gpu
from tests.harness.service import Service, to_numpy
from tests.support import ROOT, STD


@pytest.mark.parametrize(
    "kind", [pytest.param("emulated", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_the_recipe_arrives_over_cuda_as_it_does_from_a_cpu_worker(kind, data_root, tmp_path):
    def first_batches(device, **options):
        with Service(tmp_path) as service:
            service.add_worker(device, "--data-root", images, env={"EMULATED_GPU_UNCHECKED": ""})
            samples = service.client.register("train", scope["train"]())["samples"]
            with service.client.loader("train", **options) as loader:
                batches = [(each.indices, *map(to_numpy, each)) for each in itertools.islice(loader, 2)]
                assert loader.transport == ("shm" if device == "cpu" else "cuda")
        assert len({index for indices, *_ in batches for index in indices.tolist()} - {-1}) == min(samples, 512)
        return batches

    images, scope = Path(os.environ.get("TEST_IMAGES", data_root / "train")).resolve(), {}
    (tmp_path / "train").symlink_to(images)
    exec(
        re.search(r"```python\n(import feedline.*?)^client = ", (ROOT / "README.md").read_text(), re.S | re.M)[1], scope
    )
    with emulated_gpu() if kind == "emulated" else contextlib.nullcontext():
        got = first_batches(kind, framework="cupy")
    for (indices, pixels, labels), want in zip(got, first_batches("cpu"), strict=True):
        assert np.array_equal(indices, want[0]) and np.array_equal(labels, want[2])
        np.testing.assert_allclose(pixels.astype(np.float32), want[1].astype(np.float32), atol=1.2 / min(STD), rtol=0)
