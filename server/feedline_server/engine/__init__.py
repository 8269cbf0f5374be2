"""Runs a pipeline: a host stage that reads and plans each batch, then kernels on CPU threads or a GPU."""
