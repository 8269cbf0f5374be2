"""What PyTorch's samplers become, and what is refused."""

import inspect
import sys

import pytest
import torch
from torch.utils import data

import feedline
from feedline.plugin._dataloader.order import Order, epoch_samples, order_of
from feedline.plugin.pytorch import DataLoader
from tests.client.plugin.dataloader.samples import Draws
from tests.harness.ports import free_port

TEN = Draws(10)


class Reversed(data.SequentialSampler):
    def __iter__(self):
        return reversed(range(len(self)))


class Stream(data.IterableDataset):
    def __iter__(self):
        yield 1


def test_pytorchs_arguments_come_first_with_its_defaults():
    theirs, ours = (list(inspect.signature(cls.__init__).parameters.values()) for cls in (data.DataLoader, DataLoader))
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize(
    ("sampler", "order"),
    [
        (data.SequentialSampler(TEN), Order(10)),
        (data.SequentialSampler(range(2)), Order(2, False, [0, 1])),
        (data.RandomSampler(TEN), Order(10, True)),
        (data.RandomSampler(TEN, num_samples=4), Order(4, True)),
        (data.SubsetRandomSampler(torch.tensor([7, 2])), Order(2, True, [7, 2])),
        (data.DistributedSampler(TEN, 4, 1, shuffle=False, drop_last=True), Order(8)),
        (data.WeightedRandomSampler([2] * 10, 6), Order(6, True, None, [2.0] * 10)),
        (range(9, 6, -1), Order(3, False, [9, 8, 7])),
        ([], Order(0, False, [])),
    ],
)
def test_samplers(sampler, order):
    assert order_of(TEN, sampler, False) == order and epoch_samples(TEN, sampler) == order.samples


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": Stream()}, "Stream is an iterable data set.*__getitem__"),
        ({"dataset": iter([1])}, "iterable data set"),
        ({"dataset": Draws}, "an object with __len__"),
        ({"dataset": Draws(scale=(number for number in ()))}, "Draws.* cannot be sent"),
        ({"sampler": Reversed(TEN)}, "Reversed.*not their subclasses.*as a list"),
        ({"sampler": data.RandomSampler(TEN, replacement=True)}, "with repeats"),
        ({"sampler": data.WeightedRandomSampler([1] * 10, 5, replacement=False)}, "replacement=False"),
        ({"sampler": data.SequentialSampler(range(11))}, "for 11 samples, and the data set has 10"),
        ({"sampler": [3, 10]}, "the index 10"),
        ({"sampler": ["a"]}, "must be integers"),
        ({"sampler": [1], "shuffle": True}, "shuffle=True cannot"),
        ({"sampler": data.BatchSampler([1], 2, False), "batch_size": None}, "Pass it as batch_sampler"),
        ({"sampler": data.DistributedSampler(TEN, 2, 1), "world_size": 1}, "rank 1 of 2"),
        ({"batch_sampler": [[1, 2]]}, "whole batches"),
        ({"batch_sampler": data.BatchSampler([1], 2, False), "batch_size": 2}, "Leave those out"),
        ({"batch_size": None, "drop_last": True}, "no last batch"),
        ({"batch_size": 0}, "'batch_size'"),
        ({"num_workers": -1}, "'num_workers'"),
        ({"collate_fn": 3}, "'collate_fn' must be a function"),
        ({"on_error": "ignore"}, "'on_error'"),
        ({"rank": 2, "world_size": 2}, "'rank'"),
        ({"service": 8400}, "a URL or a Client"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        DataLoader(**{"dataset": TEN} | arguments)


def test_a_mistyped_address_fails_when_the_loader_is_made(monkeypatch):
    monkeypatch.setattr("feedline._core.timing.FIRST_CONTACT", 0.1)
    with pytest.raises(feedline.UnavailableError, match="cannot reach"):
        DataLoader(TEN, service=f"http://127.0.0.1:{free_port()}")


def test_a_private_service_needs_the_server(monkeypatch):
    monkeypatch.setattr("feedline.plugin._dataloader.private_service._services", {})
    monkeypatch.setitem(sys.modules, "feedline_server", None)
    with pytest.raises(feedline.ArgumentError, match="only Feedline's client is installed"):
        DataLoader(TEN)
