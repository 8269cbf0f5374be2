"""Takes a whole data set through its pipeline on the workers, to find the bad samples. No outputs are sent."""

import contextlib
from collections.abc import Callable, Iterator

from feedline._core.order import RowIterator, Schedule, Sharding
from feedline._core.sources import index_count, source_ends
from feedline._fetch.bad_samples import BadSample, bad_samples_of
from feedline._fetch.fetcher import Fetcher, Share
from feedline.errors import ArgumentError


def check_samples(fetcher: Fetcher, share: Share, progress: Callable[[int, int], None]) -> Iterator[BadSample]:
    """The fetcher must be open, and of the kind that lists."""
    with contextlib.closing(fetcher):
        if share.schedule.samples is None:
            name = share.description["name"]
            raise ArgumentError(f"pipeline '{name}' has no reader, so there is no data set to check.")
        samples, ends = index_count(share.description), source_ends(share.description)
        progress(0, samples)
        order = RowIterator(Schedule(samples, Sharding(), share.schedule.batch_size), share.seed, end_epoch=1)
        while not order.has_ended():
            with fetcher.borrow(order.ahead()) as arrival:
                found = bad_samples_of(arrival.batch, ends)
            yield from found
            rows = next(order)
            progress(rows.start + rows.count, samples)
