import runpy
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/classification.py"


def test_the_example_gives_through_the_service_what_it_gives_in_process(service, data_root, monkeypatch):
    options = ["train", "--classes", "4", "--size", "32", "--batch-size", "24", "--control", service.url]
    result = subprocess.run([sys.executable, EXAMPLE, *options], capture_output=True, text=True)
    assert result.stdout.startswith("epoch 0: 53 images"), result.stderr

    monkeypatch.chdir(data_root)
    pipeline = runpy.run_path(str(EXAMPLE))["classification"]("train", 4, 32, batch_size=24)
    labels = np.repeat(range(4), [14, 13, 13, 13])
    with service.client.loader("classification", last_batch="drop") as loader:
        for batch in loader:
            for got, want in zip(batch, pipeline.run(), strict=True):
                np.testing.assert_array_equal(got, want.as_array())
            images, weights = batch
            assert (images.shape, images.dtype) == ((24, 3, 32, 32), np.float16)
            np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-6)
            own = weights[np.arange(24), labels[batch.indices]]
            assert own.mean() > 0.5 and ((own > 0.05) & (own < 0.95)).sum() >= 6
