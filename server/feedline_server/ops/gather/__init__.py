"""Operators that only move elements. Each plans a Window, which one kernel carries out."""
