"""The checkpoint of a pipeline or of an iterator: a place in the stream of batches, and what that is a place in.

Format 1 is a JSON object of `feedline_checkpoint` (the format), the fields of RunCheckpoint, and their `checksum`.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from feedline._core.order import Place, Rows, Schedule
from feedline._core.schema import brief
from feedline.errors import ArgumentError, StateError

RUN_CHECKPOINT_FORMAT = 1
# They decide which sample, and which random numbers, a place stands for.
_ORDER_ARGUMENTS = {
    "balance_classes": False,
    "group_by": None,
    "group_size": None,
    "independent": False,
    "num_shards": 1,
    "random_shuffle": False,
    "seed": -1,
    "shard_id": 0,
    "shuffle_after_epoch": False,
    "shuffle_after_epoch_seed": None,
    "stick_to_shard": False,
}


class Mark(NamedTuple):
    """Where the next batch begins."""

    epoch: int = 0  # with `offset`, the place of a RowIterator
    offset: int = 0
    left: int = 0  # of the rows that it gave last, those that no batch has taken yet
    source_epoch: int = 0  # what the external sources are told next
    iteration: int = 0

    @property
    def place(self) -> Place:
        return Place(self.epoch, self.offset)

    def left_over(self, schedule: Schedule, seed: int) -> Rows | None:
        if not self.left:
            return None
        rows = schedule.rows(seed, self.epoch, self.offset - schedule.stride)
        count = max(self.left - rows.padding, 0)
        return Rows(seed, self.epoch, rows.start + rows.count - count, count, self.left - count, rows.pad_position)


START = Mark()


@dataclass(frozen=True)
class RunCheckpoint:
    graph: str  # from `outline`
    batch_size: int
    samples: int | None  # of the readers
    seed: int
    mark: Mark
    rank: int = 0
    world_size: int = 1
    version: Mapping[str, Any] | None = None  # from a service: a loader's state, which names the version
    iterator: Mapping[str, Any] | None = None  # how far an iterator has counted

    def to_bytes(self) -> bytes:
        state = {"feedline_checkpoint": RUN_CHECKPOINT_FORMAT, **asdict(self)}
        return json.dumps(state | {"checksum": _digest(state)}).encode()

    @classmethod
    def from_bytes(cls, data: Any) -> Self:
        if not isinstance(data, bytes | bytearray | str):
            raise ArgumentError(f"'checkpoint' must be the bytes that checkpoint() gave, not {brief(data)}.")
        text = data if isinstance(data, str) else data.decode("latin-1")
        if '"feedline_checkpoint"' not in text:
            raise StateError(
                "'checkpoint' is not one of Feedline's. DALI's own cannot be read, since Feedline orders samples and "
                "draws random numbers in another way: leave it out to start afresh. For a file, pass its contents."
            )
        try:
            state = json.loads(text)
            if (found := state["feedline_checkpoint"]) > RUN_CHECKPOINT_FORMAT:
                raise StateError(
                    f"the checkpoint has format {found}; this release reads up to {RUN_CHECKPOINT_FORMAT}."
                )
            if state.pop("checksum") != _digest(state):
                raise ValueError("its checksum does not match")
            del state["feedline_checkpoint"]
            return cls(**state | {"mark": Mark(*state["mark"])})
        except StateError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise StateError(f"the checkpoint is damaged ({error}). Use an earlier one.") from None

    def require_fit(self, present: "RunCheckpoint") -> None:
        """`present` is any checkpoint of the run that is to go on from this one."""
        if self.graph != present.graph:
            raise StateError(
                "the checkpoint is from another pipeline: its operators differ, or their seeds, shuffling or shards. "
                "Build the pipeline as it was. With shards, each rank loads its own checkpoint."
            )
        for name in ("batch_size", "samples", "rank", "world_size"):
            if (theirs := getattr(self, name)) != (ours := getattr(present, name)):
                raise StateError(
                    f"the checkpoint was made with {name}={theirs}, and this run has {ours}, so its next batch is "
                    "another. Resume as it was made. A loader's state_dict() allows other batch sizes and ranks."
                )


def outline(document: Mapping[str, Any]) -> str:
    """A digest of a graph without such arguments as paths and sizes, which may change before a job resumes."""
    steps = []
    for node in document["nodes"]:
        args = node.get("args", {})
        order = {key: args[key] for key, default in _ORDER_ARGUMENTS.items() if args.get(key, default) != default}
        steps.append([node["op"], order])
    return _digest([steps, len(document["outputs"])])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
