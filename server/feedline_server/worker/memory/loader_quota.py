"""One loader's part of the budgets, and how many of its batches may be in flight within it.

The first batch runs alone, which shows its size. One lane is then the loader's minimum, and stays its own. Further
lanes come and go, after each batch, with its fair extra.
"""

import bisect
import operator
import threading

from feedline.errors import LimitError
from feedline_server.engine.memory.arenas import Workspace
from feedline_server.engine.prefetch import Crowded
from feedline_server.worker.memory.budget import Account, Budget
from feedline_server.worker.memory.cost import BatchSizes, CostModel
from feedline_server.worker.transport.slots import SlotPool


class LoaderQuota:
    """`budgets` are the host's and the GPU's."""

    def __init__(
        self, budgets: tuple[Budget, Budget], cost_model: CostModel, workspace: Workspace, slots: SlotPool
    ) -> None:
        self._accounts = [(budget, Account()) for budget in budgets]
        self._cost_model = cost_model
        self._workspace = workspace
        self._slots = slots
        self._size = BatchSizes()
        self._proven: BatchSizes | None = None  # the size when a batch last succeeded
        self._lanes = self._paid_lanes = 1  # more are paid for while batches are still in them
        self._in_flight = 0
        # A loader keeps its mapping of a slot that is no longer used, so each counts until the stream ends.
        self._slot_sizes: list[int] = []
        self._revisions: list[int] = []
        self._stopped = False
        self._changed = threading.Condition()
        slots.allow(cost_model.slots(1))

    def enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._in_flight < self._lanes or self._stopped)
            self._in_flight += 1

    def narrow(self) -> None:
        with self._changed:
            self._lanes = 1

    def reserve(self, need: BatchSizes) -> None:
        """For a batch that has entered. Raises Crowded, or LimitError if the batch is alone."""
        if all(map(operator.le, need, self._size)):
            return
        with self._changed:
            size = self._size.covering(need)
            if self._paid_lanes == 1:
                self._require(size)
            if not self._hold(size, self._paid_lanes):
                raise Crowded("the batch does not fit beside the loader's others.")

    def leave(self, succeeded: bool) -> None:
        """Once the batch's working memory has been let go."""
        with self._changed:
            self._in_flight -= 1
            if succeeded:
                self._proven = self._size
                self._choose_lanes()
            elif self._paid_lanes == 1 and not self._in_flight:
                self._forget_failed_batch()
            if (lanes := max(self._lanes, self._in_flight)) < self._paid_lanes:
                self._workspace.trim()
                self._hold(self._size, lanes)
            self._changed.notify()

    def stop(self) -> None:
        """Make `enter` return from now on."""
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def close(self) -> None:
        """Nothing may be in flight, and the slots must be closed."""
        self._workspace.trim()
        for budget, account in self._accounts:
            budget.close(account)

    def _choose_lanes(self) -> None:
        most, revisions = self._cost_model.depth.total, [budget.revision for budget, _ in self._accounts]
        if self._lanes == most and revisions == self._revisions:
            return
        self._revisions, demands = revisions, self._extras(self._size, most)
        fair = [
            budget.fair_extra(account, wanted)
            for (budget, account), wanted in zip(self._accounts, demands, strict=True)
        ]

        def too_many(lanes: int) -> bool:
            return any(map(operator.gt, self._extras(self._size, lanes), fair))

        lanes = 1 + bisect.bisect_left(range(2, most + 1), True, key=too_many)
        self._lanes = lanes if lanes <= self._paid_lanes or self._hold(self._size, lanes) else self._paid_lanes

    def _forget_failed_batch(self) -> None:
        """Or a loader that was refused would keep what it got until then."""
        proven = self._proven.host if self._proven else 0
        if self._size.host > proven:
            self._workspace.trim()
            self._workspace.host.largest = 0
            self._hold(self._size._replace(host=proven), 1)

    def _extras(self, size: BatchSizes, lanes: int) -> list[int]:
        in_idle_slots = self._slot_sizes[self._cost_model.slots(lanes) :]
        return list(
            map(operator.sub, self._cost_model.cost(size, lanes, in_idle_slots), self._cost_model.cost(size, 1))
        )

    def _require(self, size: BatchSizes) -> None:
        try:
            for (budget, account), minimum in zip(self._accounts, self._cost_model.cost(size, 1), strict=True):
                budget.require(account, minimum, "without any prefetch, this loader", newcomer=not self._proven)
        except LimitError:
            self._hold(self._size, 1)
            raise

    def _hold(self, size: BatchSizes, lanes: int) -> bool:
        """Pay for this in every budget, or change nothing."""
        before = [(budget, account, account.minimum, account.extra) for budget, account in self._accounts]
        amounts = zip(self._accounts, self._cost_model.cost(size, 1), self._extras(size, lanes), strict=True)
        if not all(budget.hold(account, minimum, extra) for (budget, account), minimum, extra in amounts):
            for budget, account, minimum, extra in before:
                budget.hold(account, minimum, extra)
            return False
        slots = self._cost_model.slots(lanes)
        self._slots.allow(slots)
        self._slot_sizes[:slots] = [self._cost_model.slot_bytes(size)] * slots
        self._size, self._paid_lanes = size, lanes
        return True
