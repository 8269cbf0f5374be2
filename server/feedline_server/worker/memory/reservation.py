"""What one loader or call has set aside, in the host's budget and the GPU's together."""

import contextlib
import operator

from feedline_server.worker.memory.budget import Account, Budget
from feedline_server.worker.memory.cost import BatchSizes, Cost, CostModel


class Reservation:
    """Its minimum is the cost of one batch of `sizes`. `owner` is the subject of an error's message."""

    def __init__(self, budgets: tuple[Budget, Budget], model: CostModel, owner: str) -> None:
        self.sizes = BatchSizes()
        self._budgets = budgets
        self._accounts = Account(), Account()
        self._model = model
        self._owner = owner
        self._revisions: list[int] = []  # of the budgets, when the fair share was last worked out

    @property
    def shares_may_have_changed(self) -> bool:
        return self._revisions != [budget.revision for budget in self._budgets]

    def covers(self, sizes: BatchSizes) -> bool:
        return all(map(operator.le, sizes, self.sizes))

    def is_within(self, share: float, sizes: BatchSizes) -> bool:
        """Whether the minimum, with these sizes too, is at most that share of each budget."""
        minimum = self._model.cost(self.sizes.covering(sizes))
        return all(nbytes <= share * budget.limit for budget, nbytes in zip(self._budgets, minimum, strict=True))

    def require(self, sizes: BatchSizes, newcomer: bool) -> None:
        """Raise the minimum to cover these sizes, waiting a little for room. Or raise LimitError and change nothing."""
        sizes = self.sizes.covering(sizes)
        with contextlib.ExitStack() as undo:
            for budget, account, minimum in zip(self._budgets, self._accounts, self._model.cost(sizes), strict=True):
                undo.callback(budget.assign, account, account.minimum, account.extra)
                budget.require(account, minimum, self._owner, newcomer)
            undo.pop_all()
        self.sizes = sizes

    def try_set(self, sizes: BatchSizes, total: Cost, newcomer: bool) -> bool:
        """Hold `total` if that is possible without waiting, or change nothing. What exceeds the minimum is extra."""
        changes = zip(self._budgets, self._accounts, self._model.cost(sizes), total, strict=True)
        with contextlib.ExitStack() as undo:
            # What grows most goes first, so that undoing it needs no room.
            for budget, account, minimum, nbytes in sorted(changes, key=lambda each: each[1].total - each[3]):
                undo.callback(budget.assign, account, account.minimum, account.extra)
                if not budget.hold(account, minimum, nbytes - minimum, newcomer):
                    return False
            undo.pop_all()
        self.sizes = sizes
        return True

    def fair_share(self, wanted: Cost) -> Cost:
        """The most that it should hold now."""
        self._revisions = [budget.revision for budget in self._budgets]
        return Cost._make(
            account.minimum + budget.fair_extra(account, nbytes - account.minimum)
            for budget, account, nbytes in zip(self._budgets, self._accounts, wanted, strict=True)
        )

    def close(self) -> None:
        for budget, account in zip(self._budgets, self._accounts, strict=True):
            budget.close(account)
