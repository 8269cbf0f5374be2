"""A loader's checkpoint: a few JSON values that name a place in the order of a pipeline version."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from feedline._schema import brief, check_value
from feedline.errors import ArgumentError, StateError

CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    pipeline: str
    version: str
    seed: int
    epoch: int
    offset: int  # positions of the epoch that the ranks together have handed to their loops

    def to_json(self) -> dict[str, Any]:
        return {"format": CHECKPOINT_FORMAT, **asdict(self)}

    @classmethod
    def from_json(cls, state: Any) -> Self:
        try:
            if not isinstance(state, Mapping):
                raise ArgumentError(f"it is {brief(state)}.")
            if (version := check_value("format", state.get("format"), "int", minimum=1)) > CHECKPOINT_FORMAT:
                raise StateError(f"the state has format {version}; this release reads up to {CHECKPOINT_FORMAT}.")
            return cls(
                check_value("pipeline", state.get("pipeline"), "str"),
                check_value("version", state.get("version"), "str"),
                check_value("seed", state.get("seed"), "int", minimum=0),
                check_counter("epoch", state.get("epoch")),
                check_counter("offset", state.get("offset")),
            )
        except ArgumentError as error:
            raise StateError(f"this is not a loader's state_dict: {error}") from None


def check_counter(name: str, value: Any) -> int:
    return check_value(name, value, "int", minimum=0, maximum=2**61)
