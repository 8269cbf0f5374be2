"""The pipeline versions that a worker has fetched and compiled."""
