"""dl_tensor_python_function"""

from typing import Any

from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Ignored, operator
from feedline_server.ops.user.function import PythonFunction
from feedline_server.user_code.calls import Call, Inputs
from feedline_server.user_code.dlpack import DlpackCall


@operator("dl_tensor_python_function")
class DlTensorPythonFunction(PythonFunction):
    """As `python_function`, but the function gets DLPack capsules, and may return them.

    They are in host memory, whatever `device` says. They hold copies, except that in-process a batch from an
    `external_source` with `no_copy`, which nothing else reads, is given where it lies.
    """

    batch_processing: bool = Arg(
        "bool", "Call it once a batch, with lists. DALI does so by default, though it documents the opposite.", True
    )
    synchronize_stream = Ignored("bool", True)

    borrows = False  # whether all its inputs are its alone, and fed with `no_copy`

    def _copies_of(self, batch: Batch, inputs: Inputs) -> Inputs:
        # DLPack's capsules cannot say that their memory is read-only.
        is_lent = self.borrows and all(samples[0].flags.writeable for samples in inputs)
        return inputs if is_lent else super()._copies_of(batch, inputs)

    def call(self) -> tuple[type[Call], dict[str, Any]]:
        kind, settings = super().call()
        return kind if self.is_source else DlpackCall, settings


DlTensorPythonFunction.schema = type(PythonFunction.schema)(**vars(DlTensorPythonFunction.schema))
