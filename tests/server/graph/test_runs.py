import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from feedline_server.graph.context import Batch, SampleError


@pytest.fixture
def batch():
    with ThreadPoolExecutor(3) as pool:
        yield Batch(None, None, None, None, pool.submit)


@pytest.mark.parametrize(
    ("sizes", "want"),
    [([5, 5, 5, 5, 5], [(0, 2), (2, 4), (4, 5)]), ([40, 1, 1], [(0, 1), (1, 3)]), ([0, 0, 10], [(0, 3)])],
)
def test_runs_cover_the_rows_by_their_sizes(batch, sizes, want):
    runs = {}
    batch.in_parallel(lambda rows: runs.update({(rows.start, rows.stop): threading.get_ident()}), np.array(sizes), 10)
    assert sorted(runs) == want
    assert threading.get_ident() not in runs.values()


def test_little_work_stays_on_the_callers_thread(batch):
    runs = []
    batch.in_parallel(lambda rows: runs.append((rows, threading.get_ident())), np.array([4, 5]), 10)
    assert runs == [(slice(0, 2), threading.get_ident())]


def test_the_first_bad_row_is_named_though_a_later_one_fails_sooner(batch):
    last_has_begun = threading.Event()

    def work(rows):
        if rows.start == 4:
            last_has_begun.set()
        assert last_has_begun.wait(60)
        if rows.start:
            raise SampleError(1, f"in the run from {rows.start}")

    with pytest.raises(SampleError, match="from 2") as raised:
        batch.in_parallel(work, np.ones(6, np.int64), 2)
    assert raised.value.row == 3
