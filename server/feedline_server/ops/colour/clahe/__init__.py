"""clahe, with OpenCV's rules for tiles, for clipping and for rounding."""
