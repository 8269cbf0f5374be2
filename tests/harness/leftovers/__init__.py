"""Keeps one test's prefetching out of the next, whose patches and spies would see it."""

import concurrent.futures
import contextlib
import weakref
from unittest import mock

from feedline_server.engine import local
from feedline_server.engine.fair_share import FairQueue


@contextlib.contextmanager
def ending_pipelines():
    """Stops the in-process pipelines that were built in the block, and waits for what they had begun."""
    # Weak, since some tests check that a dropped pipeline is freed. Whatever still runs is held by its thread.
    prefetchers, runs = weakref.WeakSet(), weakref.WeakSet()
    with _noting(local, "Prefetcher", prefetchers), _noting(FairQueue, "submit", runs):
        yield  # a test that failed is not waited for, since it may have hung
        for prefetcher in list(prefetchers):
            prefetcher.close()
        concurrent.futures.wait(list(runs))


def _noting(owner, name, results):
    original = getattr(owner, name)

    def noted(*arguments):
        results.add(result := original(*arguments))
        return result

    return mock.patch.object(owner, name, noted)
