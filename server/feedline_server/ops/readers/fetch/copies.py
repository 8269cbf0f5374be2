"""Judges samples that have no checksum, by what storage said of their files once they were read.

Workers may have their own copies of a data set, so a file's time or inode speaks only for the copy that was listed.
"""

import functools
import hashlib
import os
import socket
import time
from collections.abc import Callable

import numpy as np

from feedline.errors import DataError
from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.retries import StoreError
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import NO_TIME, WEB_TAG, Status, follows_contents, kind_of
from feedline_server.data.storage.stores import urls

_PROBED_FILES = 9
_UNPROVEN = (
    "it is another copy, or it was written, linked or given other permissions, and there is no checksum to tell "
    "whether its bytes are the same. If they are, give the reader checksums=True"
)

# Given the listed and the present statuses of some samples' files: which of them are in doubt.
StatusCheck = Callable[[Status, Status], np.ndarray]


def status_check(roots: Roots, folder: str, listing: Listing) -> tuple[StatusCheck, str]:
    """And what to say of a file that is in doubt."""
    files, checks = listing.files, listing.checks
    if checks and checks.is_strict:
        return _is_unproven, _UNPROVEN

    def is_as_listed(listed: Status, found: Status) -> bool:
        return (found.time, found.tag) == (listed.time, listed.tag)

    def is_older(listed: Status, found: Status) -> bool:
        return NO_TIME < found.time <= listing.registered

    if checks:
        # Another host may have the same mount.
        is_listed_copy = checks.place == place_of(folder) or _most(roots, folder, files, is_as_listed)
        return functools.partial(_differs, is_listed_copy), "it has another modification time or ETag"
    # Format 1 has no times. A copy that is newer than the version may be faithful, until it changes under this worker.
    is_old_copy = listing.registered != NO_TIME and _most(roots, folder, files, is_older)
    return functools.partial(_is_newer, listing.registered if is_old_copy else time.time_ns()), "it was modified since"


def _is_unproven(listed: Status, seen: Status) -> np.ndarray:
    """The default wants the listed tag, or else the very file, untouched: by its inode or its generation."""
    is_same_file = (listed.time == seen.time) & (listed.inode == seen.inode) & (seen.time != NO_TIME)
    is_same_file &= kind_of(seen.tag) != WEB_TAG
    return np.where(_have_like_tags(listed, seen), listed.tag != seen.tag, ~is_same_file)


def _differs(is_listed_copy: bool, listed: Status, seen: Status) -> np.ndarray:
    """`checksums=False` refuses only what is known to have changed."""
    by_tag = _have_like_tags(listed, seen)
    has_other_time = (listed.time != seen.time) & (listed.time != NO_TIME) & (seen.time != NO_TIME)
    counts = is_listed_copy | (by_tag & follows_contents(listed.tag))
    return counts & np.where(by_tag, listed.tag != seen.tag, has_other_time)


def _is_newer(latest: int, listed: Status, seen: Status) -> np.ndarray:
    # A copy may be dated in the future, and a web server may give the time of the request.
    return (latest < seen.time) & (seen.time <= time.time_ns()) & (kind_of(seen.tag) != WEB_TAG)


def place_of(folder: str) -> str:
    """A hash of a resolved folder and, unless that is a URL, of this host."""
    host = "" if urls.is_url(folder) else socket.gethostname()
    return hashlib.sha256(os.fsencode(host + folder)).hexdigest()[:16]


def some_of(count: int, most: int) -> np.ndarray:
    """Indices that are spread evenly."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def _have_like_tags(listed: Status, seen: Status) -> np.ndarray:
    return np.logical_and(listed.tag, kind_of(listed.tag) == kind_of(seen.tag))


def _most(roots: Roots, folder: str, files: Listing, test: Callable[[Status, Status], bool]) -> bool:
    """Whether most of a few files pass."""
    votes = 0
    for entry in some_of(len(files.name_ends), _PROBED_FILES).tolist():  # a table of labels alone names none
        try:
            found = roots.status(roots.resolve(roots.join(folder, files.name(entry))))
            votes += 1 if test(files.status(entry), found) else -1
        except StoreError:
            break  # each of the others would be tried for as long
        except (OSError, DataError):
            continue
    return votes > 0
