"""Tells the very copy of a data set that was listed, where a changed time means a changed file, from other copies."""

import hashlib
import os
import socket

import numpy as np

from feedline.errors import DataError
from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores import urls

_PROBED_FILES = 9


def place_of(folder: str) -> tuple[str, str]:
    """This host and a resolved folder, as Checks holds them."""
    host, path = (hashlib.sha256(os.fsencode(name)).hexdigest()[:16] for name in (socket.gethostname(), folder))
    return host, path


def some_of(count: int, most: int) -> np.ndarray:
    """Indices that are spread evenly."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def has_listed_times(roots: Roots, folder: str, listing: Listing) -> bool:
    """Whether local files ought to: they lie where they were listed, or most of a few do, as on a shared mount."""
    assert listing.checks
    if listing.checks.place == place_of(folder):
        return True
    files, votes = listing.files, 0
    for entry in some_of(len(files), _PROBED_FILES).tolist():
        try:
            if not urls.is_url(path := roots.join(folder, files.name(entry))):
                votes += 1 if os.stat(roots.resolve(path)).st_mtime_ns == files.times[entry] else -1
        except (OSError, DataError):
            continue
    return votes > 0
