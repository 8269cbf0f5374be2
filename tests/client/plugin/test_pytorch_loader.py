"""What PyTorch scripts expect of a loader, without a launcher."""

import torch
from torch import distributed

from tests.harness.service import contents


def test_the_sampler_sets_the_epoch(client, two_epochs):
    with client.loader("train") as loader:
        batches = iter(loader)
        loader.sampler.set_epoch(1)
        assert contents(batches) == two_epochs[1]
        assert next(iter(loader)).epoch == 2
        state = loader.state_dict()
        loader.sampler.set_epoch(0)
        assert contents(loader) == two_epochs[0]
        for epoch, want in [(1, (2, 1)), (2, (2, 1)), (3, (3, 0))]:
            loader.load_state_dict(state)
            loader.sampler.set_epoch(epoch)
            assert ((batch := next(iter(loader))).epoch, batch.step) == want


def test_ranks_follow_a_group_that_starts_later(client, two_epochs, monkeypatch):
    with client.loader("train", batch_size=4) as loader, client.loader("train", world_size=1) as whole:
        assert (loader.world_size, len(loader)) == (1, 14)
        for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
            monkeypatch.setattr(distributed, name, lambda value=value: value)
        assert next(iter(loader)).indices.tolist() == two_epochs[0][0][0][4:]
        assert (loader.rank, len(loader), whole.world_size) == (1, 7, 1)


def test_a_batch_moves_as_a_tensor_does(client):
    with client.loader("train", framework="torch") as loader:
        batch = next(iter(loader))
    assert torch.equal(batch.to(torch.device("cpu", 0), non_blocking=True)[0], batch[0])
