"""Operators that bring samples in from storage."""
