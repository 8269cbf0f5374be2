"""Live loaders, pieced together from what each of their workers has heard."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field

from feedline._fetch.bottleneck import PYTHON_STAGE, advice_for

Stage = Annotated[str, Field(pattern=f"^(trainer|storage|host|gpu|cpu|network|{PYTHON_STAGE}.*)$")]


class _Figures(BaseModel, allow_inf_nan=False):
    id: str
    pipeline: str
    version: str
    host: str
    rank: int
    world_size: int
    batch_size: int
    epoch: int
    transport: str
    samples_per_second: float
    wait_share: float = Field(description="The share of its time that the trainer waits for batches.")
    queue_fill: float = Field(description="The share of its prefetch that has arrived when it asks for one.")
    busy: dict[Stage, float] = Field(description="The share of each stage's room that is taken.")
    limit: Stage | None = Field(description="Null at first, and while no batch arrives.")


class Trainer(_Figures):
    """A loader as one worker sees it."""

    age: float
    stale: bool


class Loader(_Figures, extra="forbid"):
    """Its figures cover the last few seconds."""

    advice: str | None
    workers: list[str] = Field(description="The addresses of those that it reads from.")


def merge_loaders(workers: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    views: dict[str, list[tuple[str, Mapping[str, Any]]]] = {}
    for worker in workers:
        for trainer in worker.get("trainers", ()):
            views.setdefault(trainer["id"], []).append((worker["address"], trainer))
    loaders = []
    for seen in views.values():
        best = min((trainer for _, trainer in seen), key=_doubt)
        addresses = sorted({address for address, _ in seen})
        figures = {key: best[key] for key in _Figures.model_fields}
        loaders.append(figures | {"advice": advice_for(best["limit"] or ""), "workers": addresses})
    return sorted(loaders, key=lambda loader: (loader["pipeline"], loader["rank"], loader["id"]))


def _doubt(trainer: Mapping[str, Any]) -> tuple[bool, float, float]:
    """The latest report counts. If all are stale, a worker that owes a batch knows more than one that does not."""
    return trainer["stale"], -trainer["wait_share"] if trainer["stale"] else 0.0, trainer["age"]
