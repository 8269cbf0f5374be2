"""The base classes of a reader that decide which samples it gives, and in what order."""
