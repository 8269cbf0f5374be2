"""Spaces the requests to a server that throttles them.

It limits their rate, and with that how many are in flight. A limit on the latter alone would not do: one connection to
a near store makes a thousand requests a second.
"""

import math
from collections.abc import Hashable

_WINDOW_SECONDS = 1.0
# Fewer refusals in a window are chance, or one object's trouble, and are only retried.
_LEAST_REFUSED, _LEAST_SHARE = 3, 0.1
# The rate falls to this share of what the server has just accepted.
_CUT, _LEAST_RATE = 0.9, 4.0
# Then it grows by 2 ** (seconds / _DOUBLING_SECONDS) ** 2: slowly near the server's limit, and fast once that is gone.
_DOUBLING_SECONDS, _FREE_SECONDS = 3.0, 12.0
# A thread wakes late, and may make up for this much.
_SLACK_SECONDS = 0.02


class Pace:
    """Of one server. All times are on the monotonic clock.

    Attributes:
        next_start: When the next request may begin.
        closed_until: When the server's `Retry-After` is over.
    """

    def __init__(self) -> None:
        self.next_start = self.closed_until = self._cut_at = self._window = -math.inf
        self._begun = self._refusals = 0  # in this window
        self._refused: set[Hashable] = set()
        self._accepted_before = 0  # in the window before
        self._limit = 0.0  # what the server accepted in a window, at the last cut

    def begin(self, now: float) -> None:
        self._turn_window(now)
        self._begun += 1
        if (rate := self.rate(now)) < math.inf:
            self.next_start = max(self.next_start, now - _SLACK_SECONDS) + 1 / rate

    def rate(self, now: float) -> float:
        """In requests a second."""
        if (since := max(0.0, now - max(self._cut_at, self.closed_until))) > _FREE_SECONDS:
            return math.inf
        return max(_LEAST_RATE, _CUT * self._limit / _WINDOW_SECONDS) * 2 ** (since / _DOUBLING_SECONDS) ** 2

    def refuse(self, request: Hashable, began: float, now: float, retry_after: float) -> bool:
        """Note a throttled request. Returns whether the rate was cut."""
        rate = self.rate(now)
        if retry_after:
            self.closed_until = max(self.closed_until, now + retry_after)
            self.next_start = max(self.next_start, self.closed_until)
        if began <= self._cut_at:  # it was still in flight, and so counted as accepted
            self._limit -= 1
            return False
        self._turn_window(now)
        self._refusals += 1
        self._refused.add(request)
        accepted = self._accepted(now)
        if not retry_after and len(self._refused) < max(_LEAST_REFUSED, _LEAST_SHARE * accepted):
            return False
        self._limit, self._cut_at = min(accepted, rate * _WINDOW_SECONDS), now
        self._open_window(now, 0)
        return True

    def _accepted(self, now: float) -> float:
        """How many requests the server takes in a window."""
        accepted = self._begun - self._refusals
        if self._window != self._cut_at:
            return max(accepted, self._accepted_before)
        # Only a part of a window has passed since the cut, which is too little to go down by much.
        return max(0.8 * self._limit, accepted / max((now - self._window) / _WINDOW_SECONDS, 0.1))

    def _turn_window(self, now: float) -> None:
        if (age := now - self._window) >= _WINDOW_SECONDS:
            self._open_window(now, self._begun - self._refusals if age < 2 * _WINDOW_SECONDS else 0)

    def _open_window(self, now: float, accepted_before: int) -> None:
        self._window, self._accepted_before, self._begun, self._refusals = now, accepted_before, 0, 0
        self._refused.clear()
