"""From layers and an operator to the arrays of their CPU kernel. Only those who run one import this, and Numba."""
