"""Numba kernels for the CPU. Numba is slow to import, so callers import these on first use."""
