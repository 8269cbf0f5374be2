import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

from tests.examples.datasets import CASES, PATCH, store_scans
from tests.harness.service import Service
from tests.support import ROOT

pytestmark = pytest.mark.slow


def misfit(volume, mask):
    """What is left of the volume after taking away the mask, under the blur and the brightness that fit best."""
    blurred = (ndimage.gaussian_filter(1.0 * (mask[0] > 0), sigma, mode="mirror") for sigma in np.arange(0, 1.6, 0.1))
    return min(np.std(volume[0] - shape * np.vdot(shape, volume[0]) / np.vdot(shape, shape)) for shape in blurred)


def test_patches_hold_objects_and_masks_stay_aligned(tmp_path):
    store_scans(tmp_path / "scans")
    with Service(tmp_path) as service:
        service.add_worker()
        options = ["scans", "--control", service.url, "--patch", str(PATCH), "--batch-size", "4"]
        printed = subprocess.check_output([sys.executable, ROOT / "examples/segmentation_3d.py", *options], text=True)
        with service.client.loader("segmentation", zero_copy=False) as loader:
            samples = [row for _ in range(20) for batch in loader for row in zip(batch.indices, *batch, strict=True)]
    assert f"epoch 0: {CASES} patches, of which {sum(mask.any() for *_, mask in samples[:CASES])} hold" in printed
    notches, untouched = [], 0
    for case, volume, mask in samples:
        assert (volume.shape, mask.shape) == ((2, PATCH, PATCH, PATCH), (1, PATCH, PATCH, PATCH))
        assert set(np.unique(mask)) <= {0, case + 1}
        untouched += np.allclose(volume, [20 * (mask[0] > 0), -20 * (mask[0] > 0)], atol=1e-3)
        inside = np.argwhere(mask[0])
        if len(inside) == 6 * 7 * 8 - 8:
            assert misfit(volume, mask) < 0.45 < misfit(volume, np.roll(mask, 1, axis=2))  # the noise is up to 0.43
            notches.append(tuple(inside.mean(axis=0) > (inside.min(axis=0) + inside.max(axis=0)) / 2))
    assert len(notches) / len(samples) == pytest.approx(0.4, abs=0.1)  # by chance alone, about 1 in 100
    assert len(set(notches)) == 8
    assert 0.5 < untouched / len(samples) < 0.85
