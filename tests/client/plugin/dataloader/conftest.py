import functools

import pytest

from feedline.plugin.pytorch import DataLoader
from tests.client.plugin.dataloader.comparing import rows
from tests.client.plugin.dataloader.samples import Draws


@pytest.fixture(scope="package")
def shuffled():
    """Makes loaders of `Draws`."""
    return functools.partial(DataLoader, Draws(), batch_size=4, shuffle=True, num_workers=2, seed=5)


@pytest.fixture(scope="package")
def epochs(shuffled):
    """The rows of the first four."""
    with shuffled() as loader:
        return [rows(loader) for _ in range(4)]
