"""How much memory one batch may take, so that an outsize one is refused before anything is allocated."""

from feedline.errors import LimitError


class BatchLimit:
    """What one batch has claimed of one kind of memory."""

    def __init__(self, memory: int, kind: str) -> None:
        # At least two batches exist at once: one that a trainer holds, and the next.
        self._limit = memory // 2
        self._kind = kind
        self._claimed = 0

    def claim(self, nbytes: int) -> None:
        self._claimed += nbytes
        if self._claimed > self._limit:
            raise LimitError(
                f"its {nbytes / 2**20:,.0f} MiB bring one batch to {self._claimed / 2**20:,.0f} MiB, and the budget is "
                f"{self._limit / 2**20:,.0f} MiB, half of the {self._kind}. Use smaller samples or a smaller batch."
            )
