import itertools

import numpy as np
from PIL import Image

from feedline_server.recipe import photo_files


def photos(sizes):
    """The demo's photographs in turn, with these heights and widths."""
    pairs = zip(itertools.cycle(photo_files()), sizes)
    return [np.array(Image.open(file).resize(size[::-1], Image.Resampling.NEAREST)) for file, size in pairs]
