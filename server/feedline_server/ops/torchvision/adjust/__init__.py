"""One kernel that gives each RGB image an operation of its own, with the arithmetic of Pillow or of torch.

The colour matrices and the warps round to nearest and follow DALI. These drop fractions, have a hue in HSV, and do not
blend an edge with the fill. A choice among them also needs no branches, each of which costs launches and copies.
"""
