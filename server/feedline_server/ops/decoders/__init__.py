"""Operators that turn encoded files into tensors."""
