"""Computes a batch once for all the loaders that want it."""
