"""Filters that pick a value from a window by its rank: the greatest, the least or the middle one.

No value is computed, so every device gives the same bytes.
"""
