"""How a budget is divided, what the batch cache keeps of it, and where the default comes from."""

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._core.order import Rows
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.engine.device import Gpu
from feedline_server.worker.memory import budget as budgets
from feedline_server.worker.memory.budget import Account, Budget
from feedline_server.worker.memory.cost import BatchSizes
from feedline_server.worker.sharing.batch_cache import BatchCache

ENTRY = 3 * 4096  # for a batch of 4,400 bytes


@pytest.fixture(autouse=True)
def _no_patience(monkeypatch):
    monkeypatch.setattr(budgets, "_WAIT_SECONDS", 0)


def test_prefetch_shares_half_of_what_the_minimums_leave():
    budget, accounts, demands = Budget(1000, "--memory"), [Account() for _ in range(3)], [900, 40, 900]
    for account in accounts:
        budget.require(account, 100, "it")
    for _ in range(3):
        for account, wanted in zip(accounts, demands, strict=True):
            assert budget.hold(account, 100, budget.fair_extra(account, wanted))
    assert [account.extra for account in accounts] == [155, 40, 155]
    assert not budget.hold(accounts[1], 100, 41)
    for account in accounts:
        budget.close(account)
    assert budget.used == 0


def test_a_newcomer_leaves_room_for_the_others_to_grow():
    budget, old, new = Budget(1000, "--memory"), Account(), Account()
    budget.require(old, 800, "it")
    with pytest.raises(feedline.LimitError, match="Close loaders"):
        budget.require(new, 101, "it", newcomer=True)
    budget.require(new, 100, "it", newcomer=True)
    budget.require(old, 900, "it")
    assert budget.used == 1000


class Cached:
    def __init__(self, engine, entries, shape=(1100,)):
        pipeline = feedline.Pipeline(1)
        pipeline.set_outputs(fn.random.uniform(shape=list(shape)))
        self.engine, self.program = engine, Program(CheckedGraph(pipeline.to_dict()), engine.gpu is not None)
        self.budget = Budget(100 * ENTRY, "--memory")
        self.cache = BatchCache(entries * ENTRY, engine, self.budget)
        self.budget.reclaimers.append(self.cache.drop_oldest)

    def compute(self, start, count=1):
        batch = self.engine.prepare(self.program, task_for([rows := Rows(0, 0, start, count)]))
        return self.cache.compute((None, rows), batch, BatchSizes())

    def bytes_of(self, entry):
        self.engine.copy(entry.batch, copy := np.zeros(entry.batch.nbytes, np.uint8))
        return copy.tobytes()

    def starts(self):
        return [start for start in range(20) if self.cache.get((None, Rows(0, 0, start, 1)))]


def test_a_batch_that_has_left_the_cache_stays_intact_and_counted_while_it_is_held(device):
    cached = Cached(Engine(None if device == "cpu" else Gpu(0), 1), entries=3)
    held = cached.compute(0)
    before = cached.bytes_of(held)
    assert all(cached.bytes_of(cached.compute(start)) != before for start in range(1, 10))
    assert cached.bytes_of(held) == before
    assert (cached.starts(), cached.cache.nbytes, cached.budget.used) == ([7, 8, 9], 3 * ENTRY, 4 * ENTRY)
    del held
    assert cached.budget.used == 3 * ENTRY


def test_the_cache_gives_way_to_loaders():
    cached, account = Cached(Engine(None, 1), entries=10), Account()
    for start in range(10):
        cached.compute(start)
    cached.budget.require(account, 98 * ENTRY, "it")
    assert cached.starts() == [8, 9]
    assert cached.compute(10) and cached.starts() == [9, 10]
    cached.budget.require(account, 100 * ENTRY, "it")
    assert cached.compute(11) is None and cached.budget.used == cached.budget.limit


def test_the_tables_of_tiny_samples_count_and_an_outsize_batch_evicts_nothing():
    cached = Cached(Engine(None, 1), entries=3, shape=(1,))
    cached.compute(0)
    assert cached.compute(1, count=2000) is None and cached.starts() == [0]
