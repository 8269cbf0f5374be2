"""Generated from proto/feedline/v1 by scripts/generate-proto."""
