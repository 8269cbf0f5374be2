"""Finds the samples that keep a batch from being made, and others to stand in for them."""
