"""decoders.pil_image"""

import numpy as np

from feedline_server.graph.declaration import operator
from feedline_server.ops.decoders.image import ImageDecoder


@operator("decoders.pil_image", syntax="feedline.transforms.decode")
class DecodePilImage(ImageDecoder):
    """Give the uint8 RGB pixels that torchvision's loader does: Pillow's, with EXIF left alone.

    Baseline JPEGs and plain PNGs take the quick ways of `decoders.image`. Pillow has the last word on every other
    file, so gray of 16 bits is clipped at 255, and a damaged JPEG that Pillow fills in is a picture.
    """

    output_type = "rgb"
    dtype = np.dtype(np.uint8)
    adjust_orientation = jpeg_fancy_upsampling = use_fast_idct = False
    as_pillow = True
