"""Processes that run a version's Python, and that a worker can spare."""
