"""Notices readers whose samples are meant to be pairs, such as images and masks, but are listed out of step.

That happens when each side lacks another file, or when a suffix changes the order: `1.jpg` sorts before `10.jpg`, but
`1_mask.png` after `10_mask.png`. Two names count as a pair if they hold the same numbers or, with none, the same stem.
"""

import numpy as np

from feedline_server.data.listing.listing import Listing
from feedline_server.native.compiling import cached_jit

_SLASH, _DOT, _ZERO, _NINE = b"/.09"


def first_out_of_step(one: Listing, other: Listing) -> int | None:
    """The first sample whose partner is elsewhere in `other`. None if there is none, or the names do not pair up."""
    if not (len(one.name_ends) and len(other.name_ends)):
        return None
    ours, theirs = (_signatures(listing.names, listing.name_ends) for listing in (one, other))
    if (ours == theirs).all() or 2 * len(np.intersect1d(ours, theirs)) <= len(ours):
        return None
    return int((ours != theirs).argmax())


def are_mostly_pairs(one: Listing, other: Listing) -> bool:
    """Whether both have names, and more than half of each one's have a partner in the other."""
    if not (len(one.name_ends) and len(other.name_ends)):
        return False
    ours, theirs = (_signatures(listing.names, listing.name_ends) for listing in (one, other))
    return bool(np.isin(ours, theirs).mean() > 0.5 and np.isin(theirs, ours).mean() > 0.5)


def may_be_pairs(one: Listing, other: Listing) -> bool:
    """Whether missing files could explain how they differ. Names can pair up in ways that are not noticed."""
    fewer, more = sorted(listing.kept.total if listing.kept else len(listing) for listing in (one, other))
    if not (len(one.name_ends) and len(other.name_ends)):
        return 2 * fewer > more
    return more - fewer <= max(1, more // 10) or are_mostly_pairs(one, other)


@cached_jit(nogil=True)
def _signatures(names: np.ndarray, ends: np.ndarray) -> np.ndarray:
    result, start = np.empty(len(ends), np.int64), 0
    for sample in range(len(ends)):
        letters = numbers = 0  # hashes, of the name so far
        has_number = in_number = has_dot = False
        for byte in names[start : ends[sample]]:
            is_digit = _ZERO <= byte <= _NINE
            if byte == _DOT:  # the last one starts the extension
                result[sample], has_dot = numbers if has_number else letters, True
            if byte == _SLASH:
                letters, numbers, has_number, has_dot = 0, 0, False, False
            else:
                letters = letters * 1_000_003 + byte
            if is_digit:
                numbers = numbers * (11 if in_number else 1_000_003) + byte - _ZERO + 1
            has_number, in_number = has_number or is_digit, is_digit
        if not has_dot:
            result[sample] = numbers if has_number else letters
        start = ends[sample]
    return result
