"""Which workers one loader should read from. Every rank works this out alone, from the same list."""

import socket
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# Each worker in use costs slots there and batches here, so more than this must be asked for.
MOST_BY_DEFAULT = 4
_OWN_GPU, _OWN_HOST, _ELSEWHERE = range(3)

Worker = Mapping[str, Any]


def kind_to_use(workers: Sequence[Worker]) -> str:
    """CPU and GPU workers differ in the last bit, so a loader never mixes them."""
    return "gpu" if any(worker["device"] == "gpu" for worker in workers) else "cpu"


def job_number(version: str, seed: int) -> int:
    """Trainers that may share batches start at the same worker. Others spread, so that a larger fleet helps them."""
    return zlib.crc32(f"{version} {seed}".encode())


@dataclass(frozen=True)
class Preference:
    kind: str
    gpu_uuid: str | None  # the trainer's, if batches can come over cuda
    rank: int
    world_size: int
    most: int | None
    job: int = 0  # from `job_number`

    def ranked(self, workers: Sequence[Worker]) -> list[str]:
        """Addresses, best first: on the trainer's GPU, on its host, elsewhere. Each rank starts at its own place."""
        tiers = self._tiers(workers)
        count = self._count(tiers)
        first = self.job + self.rank * count
        return [tier[(first + i) % len(tier)] for tier in tiers.values() for i in range(len(tier))]

    def chosen(self, workers: Sequence[Worker]) -> list[str]:
        """The addresses to read from."""
        return self.ranked(workers)[: self._count(self._tiers(workers))]

    def _tiers(self, workers: Sequence[Worker]) -> dict[int, list[str]]:
        host = socket.gethostname()
        tiers: dict[int, list[str]] = {}
        for worker in {worker["address"]: worker for worker in workers}.values():  # a restarted one is there twice
            if worker["device"] == self.kind:
                on_gpu = self.gpu_uuid is not None and worker["gpu_uuid"] == self.gpu_uuid
                tier = _OWN_GPU if on_gpu else _OWN_HOST if worker["host"] == host else _ELSEWHERE
                tiers.setdefault(tier, []).append(worker["address"])
        return dict(sorted(tiers.items()))

    def _count(self, tiers: Mapping[int, Sequence[str]]) -> int:
        sizes = [len(tier) for tier in tiers.values()] or [0]
        # Other GPUs' workers have trainers of their own, and their batches would have to cross the host.
        usable = sizes[0] if _OWN_GPU in tiers else sum(sizes)
        share = -(-sum(sizes) // self.world_size)
        # A second worker, if one is as near as the first, covers for a slow or a lost one.
        return min(usable, self.most or min(MOST_BY_DEFAULT, max(share, min(2, sizes[0]))))
