"""check_output: what a pipeline's `output_dtype`, `output_ndim` and `output_layout` become."""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.declaration import Arg, operator
from feedline_server.graph.ragged import Spec
from feedline_server.ops.views import View


@operator("check_output", syntax="pipeline_def(output_dtype=..., output_ndim=..., output_layout=...)")
class CheckOutput(View):
    """Give the input unchanged, and refuse the pipeline if it is not what was declared.

    Python spells it with the pipeline's settings `output_dtype`, `output_ndim` and `output_layout`.
    """

    position: int = Arg("int", "Which of the pipeline's outputs this is, for the message.", 0, minimum=0)
    dtype: np.dtype | None = Arg("dtype", "The type that it must have.")
    ndim: int | None = Arg("int", "The number of axes that its samples must have.", minimum=0)
    layout: str | None = Arg("str", "The layout that it must have.")

    def infer(self, source: Spec) -> Spec:
        for key in ("dtype", "ndim", "layout"):
            declared, found = getattr(self, key), getattr(source, key)
            if declared is not None and declared != found:
                raise ArgumentError(
                    f"output {self.position} has the {key} '{found}', but 'output_{key}' declares '{declared}'. "
                    "Change one of them."
                )
        return source
