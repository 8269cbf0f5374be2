"""Data sets: where they may lie, how they are listed, and the order in which an epoch visits them."""
