"""Decides how long a call waits for a control plane that is away.

From outside, a mistyped address looks like an outage. So a call waits for its whole timeout only if something shows
that the address is right, or if the caller has asked for that timeout.
"""

import logging
import os
import time
from typing import Literal

from feedline._core import timing
from feedline._core.deadline import Deadline
from feedline.errors import UnavailableError

log = logging.getLogger("feedline")

# Daemons wait briefly, since their callers can turn to another.
Waiting = Literal["briefly", "if_known", "always"]

SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 1.0
_LOG_SECONDS = 60

# The addresses at which a control plane has answered this process.
known: set[str] = set()


class AwayError(UnavailableError):
    """One try has failed, and a later one may not."""

    def __init__(self, message: str, was_refused: bool = False) -> None:
        super().__init__(message)
        self.was_refused = was_refused


class Outage:
    """The waits of one call."""

    def __init__(self, url: str, seconds: float, waiting: Waiting) -> None:
        self.deadline = Deadline(seconds)
        self._url, self._waiting = url, waiting
        self._brief = Deadline(min(seconds, timing.FIRST_CONTACT))
        self._next_log = Deadline(timing.FIRST_CONTACT)

    def wait(self, error: AwayError) -> None:
        """Pause before the next try, or give up."""
        deadline = self.deadline if self._is_worth_waiting(error) else self._brief
        if deadline.left < 3 * SHORTEST_PAUSE:
            waited = f" It was waited for {deadline.seconds:g} s." if deadline is self.deadline else ""
            raise UnavailableError(f"{error}{waited}") from None
        if not self._next_log.left:
            log.warning("waiting up to %.0f s more for the control plane: %s", deadline.left, error)
            self._next_log = Deadline(_LOG_SECONDS)
        time.sleep(SHORTEST_PAUSE if self._brief.left else min(_LONGEST_PAUSE, deadline.left - SHORTEST_PAUSE))

    def _is_worth_waiting(self, error: AwayError) -> bool:
        # Kubernetes refuses connections to a Service without a ready pod. A mistyped one has no address at all.
        is_a_service = error.was_refused and "KUBERNETES_SERVICE_HOST" in os.environ
        return self._waiting == "always" or (self._waiting == "if_known" and (self._url in known or is_a_service))
