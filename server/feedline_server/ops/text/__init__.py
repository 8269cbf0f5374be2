"""Operators on text, which is UTF-8 in uint8."""
