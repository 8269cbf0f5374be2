"""The operators behind `feedline.transforms`, which have torchvision's meaning where the others have DALI's.

Most are lowered to parts of the usual kernel families, and so fuse as those do.
"""
