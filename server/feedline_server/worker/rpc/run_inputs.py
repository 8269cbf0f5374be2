"""Checks what a call declares, and takes its samples. Nothing that the caller says of them is trusted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline._core.schema import ENUMS, brief
from feedline._graph.external_source import check_sample_type
from feedline._graph.inputs import common_rows, require_names
from feedline._transport.chunks import IncomingChunks
from feedline.errors import ArgumentError, DataError
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.memory.arenas import ALIGNMENT
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import MAX_AXES, Extents, Ragged, Spec


class _Declared(NamedTuple):
    label: str
    spec: Spec
    size: int
    offset: int  # of its samples, in the call's memory


class RunInputs:
    """Raises unless the inputs suit the graph's sources.

    Attributes:
        nbytes: The memory that the samples take.
        table_bytes: What their extents and offsets take besides.
    """

    def __init__(self, graph: CheckedGraph, inputs: Sequence[wire.Input]) -> None:
        values = {source.input_name: value for value, source in graph.external_sources.items()}
        require_names([each.name for each in inputs], list(values))
        self.rows = common_rows(inputs)
        self.nbytes = self.table_bytes = 0
        self._inputs: dict[str, _Declared] = {}
        for each in inputs:
            with blaming(label := f"input '{each.name}'"):
                if (value := values[each.name]) in self._inputs:
                    raise ArgumentError("it is given twice.")
                if each.dtype not in ENUMS["dtype"]:
                    raise DataError(
                        f"its dtype is {brief(each.dtype)}, and must be one of {', '.join(ENUMS['dtype'])}."
                    )
                if each.ndim > MAX_AXES:
                    raise DataError(f"its samples have {each.ndim} axes, and the limit is {MAX_AXES}.")
                dtype, shape = np.dtype(each.dtype), (None,) * each.ndim
                layout = check_sample_type([(dtype, shape)], each.layout, graph.external_sources[value].declared).layout
            self._inputs[value] = _Declared(label, Spec(dtype, shape, layout), each.size, self.nbytes)
            self.nbytes += each.size + -each.size % ALIGNMENT
            self.table_bytes += 16 * self.rows * (each.ndim + 1)

    def receive(self, chunks: IncomingChunks, memory: np.ndarray) -> dict[str, Ragged]:
        """Each source's batch, by its value."""
        fed = {}
        for value, declared in self._inputs.items():
            with blaming(declared.label):
                fed[value] = self._receive(chunks, declared, memory[declared.offset :][: declared.size])
        if not chunks.has_ended():
            raise ArgumentError(f"{declared.label}: more follows its {declared.size:,} bytes, which end the call.")
        return fed

    def _receive(self, chunks: IncomingChunks, declared: _Declared, memory: np.ndarray) -> Ragged:
        spec, size = declared.spec, declared.size
        shapes = np.empty((self.rows, spec.ndim), "<i8")  # not in `memory`, for a program keeps its last shapes
        if not chunks.fill(shapes.reshape(-1).view(np.uint8)):
            raise ArgumentError(f"the data ends before the extents of its {self.rows:,} samples do.")
        if (negative := (shapes < 0).any(axis=1)).any():
            row = int(negative.argmax())
            raise ArgumentError(f"sample {row} has the shape {shapes[row].tolist()}. No extent may be negative.")
        with np.errstate(all="ignore"):  # in floats, which cannot wrap round
            needed = shapes.prod(axis=1, dtype=np.float64).sum() * spec.dtype.itemsize
        if needed != size:
            raise ArgumentError(f"its shapes add up to {needed:,.0f} bytes, and its header declares {size:,}.")
        batch = Extents.of(spec, shapes).on_host(memory)
        if not chunks.fill(memory):
            raise ArgumentError(f"the data ends before the {size:,} bytes that its header declares.")
        if spec.dtype == np.bool_:
            np.minimum(memory, 1, out=memory)  # native code relies on that
        return batch
