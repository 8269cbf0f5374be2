"""Batches are PyTorch's, and their bytes depend only on the seed and the epoch."""

import itertools
import logging

import pytest
import torch
from torch.utils import data

import feedline
from feedline.plugin._dataloader.placement import placed
from feedline.plugin._dataloader.plans import python_plan
from feedline.plugin._dataloader.private_service import private_service
from feedline.plugin.pytorch import DataLoader
from tests.client.plugin.dataloader.comparing import rows, spelled
from tests.client.plugin.dataloader.samples import Box, Draws, Mixed, Padded, Words, pad, set_token

CELL = """
import collections, numpy as np
Pair = collections.namedtuple("Pair", "square text")
POWER = 2
class Squares:
    def __len__(self):
        return 3
    def __getitem__(self, index):
        return Pair(np.arange(3) * index**POWER, str(index)), index
"""


def test_batches_have_pytorchs_structure_types_and_values_and_can_be_kept():
    with DataLoader(Mixed(), 8, pin_memory=True) as loader:
        kept = [batch for _ in range(6) for batch in loader]
        assert spelled(kept) == spelled(6 * list(data.DataLoader(Mixed(), 8)))
        assert loader.indices.tolist() == list(range(8, 14)) and loader.mask.all()
        assert (len(loader), len(loader.sampler), loader.collate_fn) == (2, 14, data.default_collate)
        assert loader.stats()["samples"] == 6 * 14 and "python:Mixed" in loader.stats()["stages"]
        assert loader.explain().startswith("'Mixed-14' runs as Python") and "ImageFolder" in loader.explain()
    assert not isinstance(loader, data.DataLoader) and DataLoader[int]


def test_a_notebooks_class_without_batching():
    exec(CELL, names := {"__name__": "__main__"})
    with DataLoader(dataset := names["Squares"](), batch_size=None) as loader:
        assert spelled(list(loader)) == spelled(list(data.DataLoader(dataset, batch_size=None)))


def test_a_list_of_indices_a_collate_fn_and_a_bad_sample():
    batches = data.BatchSampler([30, 2, -1, 5, 7, 11], 4, drop_last=False)
    options = {"collate_fn": pad, "worker_init_fn": set_token, "num_workers": 1}
    with DataLoader(Words(), batch_sampler=batches, **options) as loader:
        loop = iter(loader)
        tokens = torch.tensor([[30, 99, 99, 0], [2, 99, 99, 0], [39, 99, 99, 99], [5, 99, 0, 0]])
        assert spelled(next(loop)) == spelled(Padded(tokens, (3, 3, 4, 2)))
        assert loader.indices.tolist() == [30, 2, 39, 5]
        for _ in range(2):
            with pytest.raises(feedline.DataError, match=r"no such word.* index 7 of the data set"):
                next(loop)
        with DataLoader(Words(), batch_sampler=batches, on_error="skip", **options) as skipping:
            _, last = skipping
            assert skipping.mask.tolist() == [False, True] and skipping.indices[1] == last.tokens[1, 0] == 11
            assert [sample.index for sample in skipping.bad_samples] == [7]


def test_each_epoch_has_every_sample_once_with_new_draws(epochs):
    assert all(sorted(row[0] for row in epoch) == list(range(23)) for epoch in epochs)
    assert len({tuple(row[0] for row in epoch) for epoch in epochs}) == 4
    assert len({number for epoch in epochs for row in epoch for number in row[1:]}) == 4 * 23 * 3


def test_any_processes_and_batch_size_give_the_same_bytes(shuffled, epochs):
    with shuffled(num_workers=3, batch_size=7, transport="grpc") as loader:
        assert [rows(loader), rows(loader)] == epochs[:2]
    with shuffled(drop_last=True) as loader:
        assert len(loader) == 5 and rows(loader) == epochs[0][:20]


@pytest.mark.parametrize(("drop_last", "samples"), [(False, 23), (True, 21)])
def test_distributed_samplers_divide_the_epoch_once(shuffled, epochs, drop_last, samples):
    samplers = [data.DistributedSampler(Draws(), 3, rank, seed=5, drop_last=drop_last) for rank in range(3)]
    loaders = [shuffled(shuffle=None, seed=None, sampler=sampler, batch_size=3) for sampler in samplers]
    for sampler, loader in zip(samplers, loaders, strict=True):
        sampler.set_epoch(2)
        assert loader.sampler is sampler and len(loader) == len(data.DataLoader(Draws(), 3, sampler=sampler))
    assert rows(itertools.chain(*zip(*loaders, strict=True))) == epochs[2][:samples]


def test_weighted_draws():
    sampler = data.WeightedRandomSampler([0, 3, 1], num_samples=400)
    with DataLoader(Draws(3), 100, sampler=sampler) as loader:
        drawn = [row[0] for row in rows(loader)]
        assert loader.indices.tolist() == drawn[300:] and loader.sampler.num_samples == 400
    assert len(drawn) == 400 and drawn.count(0) == 0 and 290 <= drawn.count(1) <= 310
    # Registering it has deleted the versions of the loaders that earlier tests dropped.
    assert "Mixed-14" not in [pipeline["name"] for pipeline in private_service().started().client.pipelines()]


def test_pytorchs_seed_or_a_generator_repeats_a_run(shuffled):
    def run(seed, **options):
        loader = shuffled(seed=None, **options)
        torch.manual_seed(seed)
        return rows(loader)

    def generator():
        return torch.Generator().manual_seed(8)

    assert run(1) == run(1) != run(2)
    assert run(1, generator=generator()) == run(2, generator=generator()) != run(1)
    assert shuffled(seed=None, rank=1, world_size=2).seed == 0


def test_a_change_to_the_data_set_takes_effect_at_the_next_loop(shuffled, epochs, caplog):
    dataset, options = Draws(), {"shuffle": True, "num_workers": 2, "seed": 5}
    loader, persistent = DataLoader(dataset, 4, **options), DataLoader(dataset, 4, **options, persistent_workers=True)
    assert rows(loader) == rows(persistent) == epochs[0]
    state, dataset.scale = loader.state_dict(), 3
    for each, scale in ((loader, 3), (persistent, 1)):
        batches = list(each)
        assert rows(batches) == epochs[1] and {int(one) for batch in batches for one in batch[1]} == {scale}

    with caplog.at_level(logging.WARNING):
        persistent.load_state_dict(state)
        assert not caplog.text
        loader.load_state_dict(state)
    assert "its samples are not those" in caplog.text and rows(loader) == epochs[1]


def test_a_data_set_may_hold_its_own_loader():
    dataset = Draws(0)
    dataset.loader = loader = DataLoader(dataset)
    dataset.length = 3
    before = python_plan(loader._work()).key
    loader.set_epoch(3)
    assert python_plan(loader._work()).key == before


def test_an_empty_data_set_has_no_batches(shuffled):
    loader = DataLoader(Draws(0), 4)
    loader.load_state_dict(loader.state_dict())
    assert (len(loader), list(loader), loader.stats()["samples"]) == (0, [], 0)
    assert list(shuffled(batch_size=24, drop_last=True)) == []


def test_pinning_reaches_every_tensor_and_keeps_the_structure(monkeypatch):
    def batch(value):
        tensor = torch.tensor([value])
        return [tensor, {"box": Box(tensor, "name"), "padded": Padded(tensor, (1, tensor))}]

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 1)
    assert spelled(placed(given := batch(0), None, pins=True)) == spelled(batch(1))
    assert spelled(given) == spelled(batch(0))


@pytest.mark.gpu
def test_batches_are_pinned_or_on_the_device(shuffled, epochs):
    assert all(tensor.is_pinned() for tensor in next(iter(shuffled(pin_memory=True))))
    batches = list(shuffled(device="cuda"))
    assert all(tensor.is_cuda for batch in batches for tensor in batch) and rows(batches) == epochs[0]
