"""filter.

Every path adds an element's terms in the filter's row-major order, with one fused multiply-add each, so all of
them give the same bytes, on the CPU and on a GPU. The exception is subnormal floats, which CuPy has a GPU flush to 0.
"""
