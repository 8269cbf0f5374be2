"""get_property"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline_server.graph.context import Batch, Task
from feedline_server.graph.declaration import Arg, HostOperator, Input, Operator, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.readers.base import BYTES, Reader

# As os.fsencode has them, which takes several times as long.
_AS_ON_DISK = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


class Origin(NamedTuple):
    """One output of a reader."""

    reader: Reader
    output: int

    def source_info(self, task: Task, row: int) -> str:
        return self.reader.source_infos(self.output, self.reader.indices(task)[[row]])[0]


def origin_of(operators: Sequence[Operator], value: str) -> Origin | None:
    """What a value is made from, by way of each operator's first input."""
    makers = {output: op for op in operators for output in op.node.outputs}
    while not isinstance(op := makers[value], Reader):
        if not op.node.inputs or getattr(op, "reads_other_rows", False):
            return None
        value = op.node.inputs[0]
    return Origin(op, op.node.outputs.index(value))


@operator("get_property")
class GetProperty(HostOperator):
    """Give each sample's source or layout as text, as `node.property(key)` does. It needs none of the data.

    The source is that of the reader which is reached by following first inputs, and is empty if there is none. It is a
    file's name, `TAR:OFFSET:MEMBER`, `FILE at index OFFSET` for a record, or `DATABASE at key KEY`.
    """

    role = "measure"

    data = Input("Any tensors.")
    text = Output("The text's bytes, as uint8.")

    key: str = Arg("str", "The property.", required=True, choices=["source_info", "layout"])

    origin: Origin | None = None  # of its input

    def infer(self, source: Spec) -> Spec:
        return Spec(BYTES.dtype, (len(source.layout.encode()),)) if self.key == "layout" else BYTES

    def compute(self, batch: Batch, source: Extents) -> Ragged:
        if self.key == "source_info" and self.origin:
            reader, output = self.origin
            texts = [text.encode(*_AS_ON_DISK) for text in reader.source_infos(output, reader.indices(batch.task))]
        else:
            texts = [source.layout.encode() if self.key == "layout" else b""] * len(batch)
        lengths = np.array(list(map(len, texts)))
        return Ragged.from_flat(np.frombuffer(bytearray().join(texts), np.uint8), lengths[:, None])
