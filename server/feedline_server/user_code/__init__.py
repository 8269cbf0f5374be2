"""Loads and calls users' Python. A pool's processes import this package, so it must not import the engine."""
