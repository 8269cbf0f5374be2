"""A loader's checkpoint: a few JSON values that name a place in the order of a pipeline version."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from feedline._core.schema import brief, check_value
from feedline._service.readiness import Wanted, wait_until_ready
from feedline._service.rest import ControlPlane
from feedline.errors import ArgumentError, NotFoundError, StateError

log = logging.getLogger("feedline")

CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    pipeline: str
    version: str
    seed: int
    epoch: int
    offset: int  # positions of the epoch that the ranks together have handed to their loops
    digest: str | None = None  # the version's, by which it is found in another registry

    def to_json(self) -> dict[str, Any]:
        return {"format": CHECKPOINT_FORMAT, **asdict(self)}

    def version_for(
        self, control: ControlPlane, present: Mapping[str, Any], is_fixed: bool, timeout: float
    ) -> Mapping[str, Any]:
        """The description of the version on which a loader that reads `present` goes on from here."""
        name, version = present["name"], present["version"]
        if self.pipeline != name:
            raise StateError(f"the state is from pipeline '{self.pipeline}', and this loader reads '{name}'.")
        if self.version == version:
            return present
        # An equal version stands in only for one that is gone, and the loader's own before any other.
        is_equal = self.digest is not None and self.digest == present["digest"]
        try:
            found = wait_until_ready(control, name, Wanted(self.version, None if is_equal else self.digest), timeout)
        except NotFoundError as error:
            if is_equal:
                return present
            raise NotFoundError(
                f"the state cannot be resumed: {error} To keep its place in other data or code, load "
                f"state | {{'version': '{version}'}}."
            ) from None
        if found["sharding"] != present["sharding"]:
            raise StateError(
                f"the state is from a reader with {found['sharding']}, and this loader's has {present['sharding']}. "
                "With a reader's own shards, each rank loads its own state."
            )
        if is_fixed and found["version"] != version:
            raise StateError(
                f"the state is from version {found['version']} of '{name}', and the loader was opened with "
                f"version='{version}'. Leave out 'version' to resume, or load state | {{'version': '{version}'}} to "
                "keep its place in that one."
            )
        if found["version"] != version and not is_equal:
            message = "'%s' resumes on the state's version %s, with its graph, files and code, and not on version %s"
            log.warning(message, name, found["version"], version)
        return found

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
                None if state.get("digest") is None else check_value("digest", state["digest"], "str"),
            )
        except ArgumentError as error:
            raise StateError(f"this is not a loader's state_dict: {error}") from None


def check_counter(name: str, value: Any) -> int:
    return check_value(name, value, "int", minimum=0, maximum=2**61)
