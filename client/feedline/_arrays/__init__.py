"""Turns a batch's bytes into the arrays of NumPy, PyTorch, JAX or CuPy."""
