"""peek_image_shape"""

from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.common.convert import convert
from feedline_server.ops.decoders.headers import read_headers
from feedline_server.ops.decoders.pictures import channels_of, require_files
from feedline_server.ops.shapes import Shapes


@operator("peek_image_shape")
class PeekImageShape(HostOperator):
    """Give the shape that `decoders.image` would, from the file's header alone."""

    role = "measure"

    encoded = Input("The bytes of image files.", host_needs=Needs.DATA)
    shape = Output("The height, the width and the number of channels.")

    image_type: str = Arg(
        "image_type", "The decoder's `output_type`. `ANY_DATA` and `RAW` count the file's channels.", "rgb"
    )
    adjust_orientation: bool = Arg("bool", "Measure the image upright, as its EXIF data says.", True)
    dtype = Shapes.dtype

    def infer(self, source: Spec) -> Spec:
        require_files(source)
        return Spec(self.dtype, (3,))

    def compute(self, batch: Batch, source: Ragged) -> Ragged:
        _, headers = read_headers(source, self.adjust_orientation, any_size=True, raw=self.image_type == "raw")
        shapes = headers[:, :3].copy()
        if channels := channels_of(self.image_type):
            shapes[:, 2] = channels
        return Ragged.from_dense(convert(shapes, self.dtype))
