"""Work on a batch, cut into runs of neighbouring rows for the CPU's threads. Both stages spread their work this way."""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future

Submit = Callable[[Callable[[], None]], Future[None]]


class Runs:
    """Calls of `work` on the rows between each two `edges`, in progress on a pool."""

    def __init__(self, submit: Submit, work: Callable[[slice], None], edges: Sequence[int]) -> None:
        self._futures = [submit(functools.partial(work, slice(*ends))) for ends in itertools.pairwise(edges)]

    def cancel(self) -> None:
        for future in self._futures:
            future.cancel()

    def wait(self) -> None:
        """Return when no thread is writing any more, raising the error of the first row that failed."""
        # From the end, so that this thread wakes about once and not for every run.
        errors = [_error_of(future) for future in reversed(self._futures)]
        for error in reversed(errors):
            if error is not None:
                raise error


def _error_of(future: Future[None]) -> BaseException | None:
    try:
        return future.exception()
    except CancelledError:
        return None
