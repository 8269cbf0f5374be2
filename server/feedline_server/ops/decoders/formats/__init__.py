"""A module for each image format, around the library that reads it.

Pillow reads every picture of up to 8 bits a channel that it gives in full. It narrows, rescales or refuses the others,
which go to tifffile and imagecodecs. A file's header decides which, so no library is tried after another has failed.
"""
