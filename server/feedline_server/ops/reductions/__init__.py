"""Reductions, and `normalize`, which is built on them.

Totals are kept in 64 bits. The order in which a sample's terms are added follows from its own shape alone, so its
result repeats bit for bit, whatever else is in the batch and wherever it lies in memory.
"""
