"""Disks and object stores: what may be read, and how files are found and opened."""
