"""Carries messages and batches between a worker and this process."""
