"""The settings and methods of a Pipeline that speak to DALI's executor. They have no effect here, or are refused."""

import contextlib
import enum
from typing import Any, NoReturn

from feedline._graph.nodes import DataNode
from feedline.errors import ArgumentError, StateError

# These cannot change a result. Each is an attribute, with this default.
IGNORED_SETTINGS = {
    "bytes_per_sample": 0,
    "concurrency": None,
    "default_cuda_stream_priority": 0,
    "enable_memory_stats": False,
    "exec_dynamic": True,
    "experimental_exec_dynamic": None,
    "max_streams": -1,
    "py_callback_pickler": None,
    "py_start_method": "fork",
    "set_affinity": False,
    "stream_policy": None,
}
_NO_STATISTICS = "Feedline keeps none of DALI's figures on memory. A worker's are in docs/operations/monitoring.md."

StreamPolicy = enum.Enum("StreamPolicy", "SINGLE PER_BACKEND PER_OPERATOR UNSPECIFIED")
OperatorConcurrency = enum.Enum("OperatorConcurrency", "NONE BACKEND FULL UNSPECIFIED")


class DaliExecutor:
    def release_outputs(self) -> None:
        """Has no effect: a batch's memory is used again once nothing refers to it."""

    def output_stream(self) -> None:
        """None: results are complete when they are returned."""

    def enable_api_check(self, enable: bool) -> None:
        """Has no effect: `run`, `schedule_run` and the iterators may be mixed."""

    def executor_statistics(self) -> dict[str, Any]:
        """Empty, as in DALI without `enable_memory_stats`. With that, it is refused."""
        if vars(self)["enable_memory_stats"]:
            raise StateError(f"executor_statistics: {_NO_STATISTICS}")
        return {}

    def external_source_shm_statistics(self) -> NoReturn:
        """Refused."""
        raise StateError(f"external_source_shm_statistics: {_NO_STATISTICS}")

    def add_sink(self, edge: DataNode) -> NoReturn:
        """Refused."""
        raise ArgumentError("add_sink: only nodes that an output depends on are run. Make this one an output.")

    # DALI's own is private, but the iterators of NVIDIA's examples call it.
    def _check_api_type_scope(self, _: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()
