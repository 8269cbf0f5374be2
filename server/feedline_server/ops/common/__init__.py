"""Axes, borders, conversions and launches that many operators share."""
