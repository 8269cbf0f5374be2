"""torchvision.convert"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.declaration import Arg, operator
from feedline_server.graph.lowering import Lowering
from feedline_server.graph.ragged import Spec
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.image.crop import CropMirrorNormalize
from feedline_server.ops.torchvision.base import Step, checked, require_for_channels

_TYPES = ["uint8", "float16", "float32", "float64"]


@operator("torchvision.convert", syntax="feedline.transforms.to_tensor, pil_to_tensor, to_dtype or normalize")
class Convert(Step):
    """Convert to floats, compute `(x - mean) / std` and put the channels first, or do any of these, in float32."""

    dtype: np.dtype | None = Arg("dtype", "The type of the result. The default is the input's.", choices=_TYPES)
    scale: bool = Arg("bool", "Divide by 255 on the way from uint8 to floats.", False)
    mean: list[float] | None = Arg("float", "One value, or one for each channel.", many=True)
    std: list[float] | None = Arg("float", "One value, or one for each channel.", many=True)
    channels_first: bool = Arg("bool", "The result has the layout CHW.", False)

    def check(self) -> None:
        if 0 in (self.std or ()):
            raise ArgumentError("'std' holds a 0, and nothing can be divided by it.")

    def infer(self, source: Spec) -> Spec:
        source = checked(source)
        require_type(source.dtype, _TYPES)
        dtype = source.dtype if self.dtype is None else self.dtype
        if dtype == np.uint8 and source.dtype != np.uint8:
            raise ArgumentError(f"it converts to floats, not from {source.dtype} to uint8. Use fn.cast.")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is None:
                continue
            if dtype == np.uint8:
                raise ArgumentError("only floats can be normalised, and the images are uint8. Call to_tensor first.")
            require_for_channels(name, values, source)
        layout = "CHW" if self.channels_first else source.layout
        return Spec(dtype, tuple(source.shape[source.layout.index(axis)] for axis in layout), layout)

    def lower(self, parts: Lowering, source: str) -> None:
        result = self.infer(parts.specs[source])
        white = 255 if self.scale and parts.specs[source].dtype == np.uint8 and result.dtype != np.uint8 else 1
        mean, std = ([white * value for value in values] for values in (self.mean or [0.0], self.std or [1.0]))
        parts.add(CropMirrorNormalize, source, mean=mean, std=std, dtype=result.dtype, output_layout=result.layout)
