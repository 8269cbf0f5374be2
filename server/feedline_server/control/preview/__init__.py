"""A grid of a pipeline's samples: `samples` gets them, `depiction` finds what they show, and `sheet` draws that."""
