"""flip"""

import numpy as np

from feedline_server.graph.context import Batch, PerSample
from feedline_server.graph.declaration import Arg, operator
from feedline_server.ops.image.base import ImageOperator
from feedline_server.ops.image.mapping import Mapping


@operator("flip")
class Flip(ImageOperator):
    """Reverse the chosen axes."""

    horizontal: PerSample = Arg("int", "Unless 0, reverse W.", 1, per_sample=True)
    vertical: PerSample = Arg("int", "Unless 0, reverse H.", 0, per_sample=True)
    depthwise: PerSample = Arg("int", "Unless 0, reverse D.", 0, per_sample=True)

    def edit(self, batch: Batch, mapping: Mapping) -> None:
        flags = (self.depthwise, self.vertical, self.horizontal)
        mapping.flip(np.stack([flag.values(batch) != 0 for flag in flags], axis=1))
