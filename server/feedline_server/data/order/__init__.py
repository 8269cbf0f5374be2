"""Random numbers and the order of an epoch. Golden tests freeze both, since checkpoints depend on them."""
