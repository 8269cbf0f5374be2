"""Arithmetic. Whatever computes each element by itself is a term of an Expression, which one kernel evaluates."""
