"""python_function"""

import functools
from dataclasses import replace
from typing import Any

from feedline._core.schema import OperatorSchema, OutputSchema
from feedline._graph.python_function import MOST_OUTPUTS
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Input, Needs, Output, operator
from feedline_server.ops.user.base import TakesKeywords
from feedline_server.ops.user.copies import InputCopies
from feedline_server.ops.user.python_call import PythonCall
from feedline_server.user_code.calls import Call, FunctionCall, Inputs, Request, Row


@operator("python_function")
class PythonFunction(PythonCall, TakesKeywords):
    """Call a Python function on one sample at a time. See [the rules](../guides/custom-code.md).

    It runs on the host and gets NumPy arrays, whatever `device` says.
    """

    inputs = Input("Up to 256. The function gets its own copies.", optional=True, host_needs=Needs.DATA, most=256)
    result = Output("What the function returned.", for_each="output_layouts")

    function: str = Arg("str", 'Its import path, "package.module:name". Python also takes a callable.', required=True)
    num_outputs: int = Arg("int", "With more than one, it returns a tuple.", 1, minimum=1, maximum=MOST_OUTPUTS)
    batch_processing: bool = Arg("bool", "Call it once a batch, with lists of samples, for lists of samples.", False)
    parallel: bool = Arg(
        "bool", "Beyond DALI: in-process too, call it in a pool of processes, as a worker does.", False
    )

    path_argument = "function"

    @property
    def takes_whole_batches(self) -> bool:
        return self.batch_processing or bool(self.batch_info)

    def call(self) -> tuple[type[Call], dict[str, Any]]:
        kind, settings = super().call()
        if self.is_source:
            return kind, settings
        own = {"positional": self.positional, "input_names": self.input_names, "kwargs": self.kwargs}
        return FunctionCall, settings | own | {"batch_processing": self.batch_processing}

    def take(self, code: Any) -> None:
        super().take(code)
        self._copies = InputCopies()

    def _rows_here(self, batch: Batch, request: Request) -> list[Row]:
        if isinstance(self._call, FunctionCall):
            return self._call.rows(request, functools.partial(self._copies_of, batch))
        return super()._rows_here(batch, request)

    def _copies_of(self, batch: Batch, inputs: Inputs) -> Inputs:
        return self._copies.of(batch, inputs)


class _Counted(OperatorSchema):
    """Python writes a layout for each output. JSON need not, so here it is `num_outputs` that counts."""

    def outputs_for(self, args: Any, input_count: int = 0) -> list[OutputSchema]:
        return [replace(self.outputs[0], name=f"result{place}") for place in range(args.get("num_outputs", 1))]


PythonFunction.schema = _Counted(**vars(PythonFunction.schema))
