"""Operators that draw random numbers, on the host, so that every kind of worker draws the same."""
