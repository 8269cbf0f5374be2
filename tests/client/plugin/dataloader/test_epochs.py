"""Which epoch each loop reads, and resuming."""

import copy
import itertools
import json
import pickle

import pytest
from torch.utils import data

import feedline
from tests.client.plugin.dataloader.comparing import rows
from tests.client.plugin.dataloader.samples import Draws


def look(loader):
    return rows([next(iter(loader))])


def test_each_look_of_a_single_rank_is_a_new_epoch(shuffled, epochs):
    loader = shuffled()
    iter(loader)
    assert [look(loader), look(loader), rows(loader)] == [epochs[0][:4], epochs[1][:4], epochs[2]]


def test_one_look_does_not_use_up_a_chosen_epoch(shuffled, epochs):
    loader = shuffled()
    loader.set_epoch(1)
    assert [look(loader), rows(loader)] == [epochs[1][:4], epochs[1]]
    loader.set_epoch(1)
    assert [look(loader) for _ in range(3)] == [epochs[1][:4], epochs[1][:4], epochs[2][:4]]


def test_a_rank_that_looks_alone_stays_with_the_others(shuffled, epochs):
    first, second = (shuffled(rank=rank, world_size=2) for rank in range(2))
    for epoch in epochs[:2]:
        batches = []
        for step, pair in enumerate(zip(first, second, strict=True)):
            batches += pair
            if step == 1:
                look(first)
            assert first.state_dict() == second.state_dict()
        assert rows(batches) == epoch


def test_loops_run_side_by_side(shuffled, epochs):
    loader = shuffled()
    loader.set_epoch(0)
    left, right = zip(*zip(loader, loader, strict=True), strict=True)
    assert [rows(left), rows(right)] == epochs[:2]
    assert rows(itertools.islice(itertools.cycle(loader), 12)) == 2 * epochs[2]


def test_a_distributed_sampler_tells_the_epoch_also_after_iter_and_twice(shuffled, epochs):
    sampler = data.DistributedSampler(Draws(), 1, 0, seed=5)
    loader = shuffled(shuffle=None, seed=None, sampler=sampler)
    assert [rows(loader), rows(loader)] == epochs[:2]
    loop = iter(loader)
    sampler.set_epoch(0)
    assert rows(loop) == epochs[0] and type(pickle.loads(pickle.dumps(sampler.epoch))) is int
    assert rows(copy.deepcopy(loader)) == rows(loader) == epochs[1]


def test_a_state_resumes_on_other_ranks_with_another_batch_size(shuffled, epochs):
    loader = shuffled()
    loader.set_epoch(1)
    before = rows(itertools.islice(loader, 2))
    state = json.loads(json.dumps(loader.state_dict()))
    ranks = [shuffled(seed=None, rank=rank, world_size=2, batch_size=3) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(state | {"version": "of a service that is gone"})
        rank.set_epoch(1)
    look(ranks[0])
    after, following = (rows(itertools.chain(*zip(*ranks, strict=True))) for _ in range(2))
    assert [before + after, following] == epochs[1:3]


def test_a_state_from_an_epochs_end_goes_on_with_the_next(shuffled, epochs):
    loader, resumed = shuffled(), shuffled(seed=6)
    assert len(list(itertools.islice(loader, len(loader)))) == 6
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(0)  # as Lightning does
    assert rows(resumed) == epochs[1] and resumed.seed == 5


def test_states_that_cannot_be_resumed(shuffled):
    loader = shuffled()
    next(loop := iter(loader))
    with pytest.raises(feedline.StateError, match="'Draws-24', and this loader reads 'Draws-23'"):
        loader.load_state_dict(loader.state_dict() | {"pipeline": "Draws-24"})
    with pytest.raises(feedline.StateError, match="not a loader's state_dict"):
        loader.load_state_dict({"epoch": 1})
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(feedline.StateError, match="cannot finish its epoch"):
        next(loop)


def test_a_closed_loader_goes_on_with_its_next_epoch(shuffled, epochs):
    with shuffled() as loader:
        batches = list(loader)
    assert [rows(batches), rows(loader)] == epochs[:2]
