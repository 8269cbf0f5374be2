"""What an iterator reads from: one pipeline's endless stream of batches, as a framework's arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

from feedline._core.order import Schedule
from feedline._core.run_checkpoint import Mark, RunCheckpoint
from feedline._graph.catalogue import role_of
from feedline._graph.mix import MIX
from feedline.pipeline import Pipeline


class Feed:
    batch_size: int
    outputs: int  # how many arrays a batch has
    readers: dict[str, bool]  # whether each has `pad_last_batch`, by name
    schedule: Schedule  # this feed's share of a padded epoch
    mark: Mark  # where the next batch begins
    resumed: RunCheckpoint | None  # what it began at

    def pad(self) -> None:
        """Make the stream what it would be with `pad_last_batch`. Only before the first `run`."""
        raise NotImplementedError

    def run(self) -> list[Any]:
        """The next batch. StopIteration means that a source has ended, and an error skips nothing."""
        raise NotImplementedError

    def restart(self) -> None:
        """Go on after StopIteration."""

    def checkpoint(self, mark: Mark) -> RunCheckpoint:
        raise NotImplementedError

    def close(self) -> None:
        """Batches that are still held stay valid."""


def gpu_hints(pipeline: Pipeline | Mapping[str, Any]) -> list[bool]:
    """For each output, whether DALI would have it on a GPU."""
    if isinstance(pipeline, Pipeline):
        if pipeline._graph is not None:  # the JSON form does not record a final `.gpu()`
            return [node.device == "gpu" for node in pipeline._graph.outputs]
        pipeline = pipeline.to_dict()
    devices = {value: node.get("device") for node in pipeline["nodes"] for value in node["outputs"]}
    return [devices[value] in ("gpu", "mixed") for value in pipeline["outputs"]]


def row_readers(nodes: Sequence[Any]) -> list[Any]:
    """The readers that have a sample for every row, which a mix's sources have not."""
    mixed = {value for node in nodes if node["op"] == MIX for value in node["inputs"] if isinstance(value, str)}
    return [node for node in nodes if role_of(node["op"]) == "reader" and mixed.isdisjoint(node["outputs"])]
