"""dl_tensor_python_function"""

from typing import Any

from feedline_server.graph.declaration import Arg, Ignored, operator
from feedline_server.ops.user.function import PythonFunction
from feedline_server.user_code.calls import Call
from feedline_server.user_code.dlpack import DlpackCall


@operator("dl_tensor_python_function")
class DlTensorPythonFunction(PythonFunction):
    """As `python_function`, but the function gets DLPack capsules, and may return them.

    They are in host memory, whatever `device` says.
    """

    batch_processing: bool = Arg(
        "bool", "Call it once a batch, with lists. DALI does so by default, though it documents the opposite.", True
    )
    synchronize_stream = Ignored("bool", True)

    def call(self) -> tuple[type[Call], dict[str, Any]]:
        kind, settings = super().call()
        return kind if self.is_source else DlpackCall, settings


DlTensorPythonFunction.schema = type(PythonFunction.schema)(**vars(DlTensorPythonFunction.schema))
