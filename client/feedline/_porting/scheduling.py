"""DALI's count of the batches that were scheduled and not yet taken, which decides when `iter_setup` is called."""

from collections.abc import Callable


class Scheduled:
    """An epoch's first `add` schedules `depth` batches, and each later one another."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.count = 0
        self._is_first, self._has_ended = True, False

    def add(self, iter_setup: Callable[[], object]) -> None:
        batches, self._is_first = self.depth if self._is_first else 1, False
        try:
            for _ in range(0 if self._has_ended else batches):
                iter_setup()
                self.count += 1
        except StopIteration:
            self._has_ended = True

    def take(self) -> None:
        if not self.count:
            raise StopIteration(
                "the epoch has ended." if self._has_ended else "nothing is scheduled: call schedule_run."
            )
        self.count -= 1

    def end(self) -> None:
        """A source has ended, so what is still scheduled will not come."""
        self.count, self._has_ended = 0, True

    def reset(self) -> None:
        if self._has_ended:
            self._is_first, self._has_ended = True, False
