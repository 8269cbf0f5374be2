"""Takes a whole data set through its pipeline on the workers, to find the bad samples. No outputs are sent."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from feedline._core.order import Rows
from feedline._fetch.bad_samples import BadSample, bad_samples_of
from feedline._loader.loader import Loader
from feedline.errors import ArgumentError


def check_samples(loader: Loader, progress: Callable[[int, int], None]) -> Iterator[BadSample]:
    """The loader's streams must be of the kind that lists. It brings the spreading over workers, and failover."""
    with contextlib.closing(loader):
        if (samples := loader._schedule.samples) is None:
            raise ArgumentError(f"pipeline '{loader.name}' has no reader, so there is no data set to check.")
        size = loader.batch_size
        progress(0, samples)
        for start in range(0, samples, size):
            starts = itertools.islice(range(start, samples, size), loader._pool.horizon + 1)
            window = [Rows(loader.seed, 0, at, min(size, samples - at)) for at in starts]
            arrival, _ = loader._persist(window)
            if arrival.release:
                arrival.release()
            loader._pool.prefetch(window[1:])
            yield from bad_samples_of(arrival.batch)
            progress(start + window[0].count, samples)
