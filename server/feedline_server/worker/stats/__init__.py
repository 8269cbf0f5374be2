"""What a worker counts, for its metrics and the web page."""
