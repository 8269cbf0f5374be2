"""Calls to the control plane: versions, workers, and the ranks of a job."""
