"""A pool's part of the worker's budget. Its first process is a minimum, and the others are extra, as prefetch is."""

from feedline_server.user_code.pool.pool import PoolMemory
from feedline_server.worker.memory.budget import Account, Budget


class BudgetedPoolMemory(PoolMemory):
    def __init__(self, budget: Budget, pipeline: str) -> None:
        self._budget, self._account, self._pipeline = budget, Account(), pipeline

    def require(self, nbytes: int) -> None:
        self._budget.require(self._account, nbytes, f"the Python of '{self._pipeline}'", newcomer=True)

    def hold(self, minimum: int, extra: int) -> bool:
        if not minimum:
            self._budget.close(self._account)
        return not minimum or self._budget.hold(self._account, minimum, extra)
