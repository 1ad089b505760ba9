"""Loops over plain arrays, for Numba and Triton. They import no layer."""
