"""Reads a listing's bytes from storage, and checks that they are the ones that were listed."""
