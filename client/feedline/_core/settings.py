"""Pipeline-wide settings, checked alike by the client and the server."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline._core.schema import brief, check_value, refuse_unknown
from feedline.errors import ArgumentError

MAX_BATCH_SIZE = 1 << 20
MAX_QUEUE_DEPTH = 64
# Of the samples that have killed a process or hung a decoder, so many are remembered for each version.
MAX_SUSPECTS = 1024
PIPELINE_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"


class QueueDepth(NamedTuple):
    """How many batches may wait for the kernels (`cpu_size`) and for the consumer (`gpu_size`)."""

    cpu_size: int
    gpu_size: int

    @property
    def total(self) -> int:
        """How many batches may be under way at once."""
        return self.cpu_size + self.gpu_size


# For a pipeline that names none, except on a GPU worker.
DEFAULT_DEPTH = QueueDepth(2, 2)


def check_batch_size(value: Any) -> int:
    return check_value("batch_size", value, "int", minimum=1, maximum=MAX_BATCH_SIZE)


def check_seed(value: Any) -> int:
    return 0 if value is None else max(0, check_value("seed", value, "int", minimum=-1))


def check_queue_depth(value: Any) -> QueueDepth | None:
    def size(name: str, item: Any) -> int:
        return check_value(name, item, "int", minimum=1, maximum=MAX_QUEUE_DEPTH)

    if value is None:
        return None
    if not isinstance(value, Mapping):
        both = size("prefetch_queue_depth", value)
        return QueueDepth(both, both)
    refuse_unknown("key of prefetch_queue_depth", value, QueueDepth._fields)
    return QueueDepth(*(size(f"prefetch_queue_depth.{key}", value.get(key)) for key in QueueDepth._fields))


def check_pipeline_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(PIPELINE_NAME, name):
        raise ArgumentError(
            f"{brief(name)} cannot name a pipeline. Use up to 128 letters, digits, '_', '.' and '-', "
            "and start with a letter or a digit."
        )
    return name


def is_generated_name(name: str) -> bool:
    """Whether a plugin has made it from a digest of the graph."""
    return re.fullmatch("pipeline-[0-9a-f]{16}", name) is not None
