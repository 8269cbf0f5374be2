"""What an iterator reads from: one pipeline's endless stream of batches, as a framework's arrays."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from feedline._core.order import Schedule
from feedline._core.run_checkpoint import Mark, RunCheckpoint
from feedline._graph.catalogue import role_of
from feedline._graph.mix import MIX
from feedline.pipeline import Pipeline

_ORDER = {"random_shuffle": False, "shuffle_after_epoch": False, "num_shards": 1, "seed": -1}
_FOLLOWED = ("weights", "weight_column", "class_weights", "balance_classes", "group_by")


class Feed:
    batch_size: int
    outputs: int  # how many arrays a batch has
    readers: dict[str, bool]  # whether each of those that make the epoch has `pad_last_batch`, by name
    independent: list[str]  # the names of the others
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


def led_by(pipeline: Pipeline, reader_name: str | None) -> Pipeline:
    """A copy whose epochs that reader makes, if it cannot be in step with the first. Otherwise the pipeline itself."""
    if reader_name is None:
        return pipeline
    readers = {name_of(node): node.get("args", {}) for node in row_readers(pipeline.to_dict()["nodes"], ())}
    undeclared = [args for args in readers.values() if not args.get("independent")]
    if reader_name not in readers or (named := readers[reader_name]) not in undeclared:
        return pipeline
    if pipeline._fed_calls() or any(args.get("leads") for args in undeclared):  # a copy would not be fed
        return pipeline
    differing = {
        name for name, default in _ORDER.items() if named.get(name, default) != undeclared[0].get(name, default)
    }
    may_follow = "seed" in differing or any(args.get(name) for args in undeclared for name in _FOLLOWED)
    if not differing or (may_follow and "num_shards" not in differing):
        return pipeline
    other = pipeline._with()
    for node in row_readers(other.to_dict()["nodes"], ()):
        if name_of(node) == reader_name:
            node["args"] = named | {"leads": True}
    return other


def name_of(reader: Mapping[str, Any]) -> str:
    return reader.get("name") or reader["outputs"][0]


def row_readers(nodes: Sequence[Any], independent: Collection[str]) -> list[Any]:
    """The readers that make the epoch, which a mix's sources and the independent ones do not."""
    mixed = {value for node in nodes if node["op"] == MIX for value in node["inputs"] if isinstance(value, str)}
    readers = [node for node in nodes if role_of(node["op"]) == "reader" and mixed.isdisjoint(node["outputs"])]
    return [node for node in readers if name_of(node) not in independent]
