"""Makes a batch that may have killed a worker in a separate process first."""
