# Matrices of many kinds and sizes up to m x n, with every sparsity and noise level, real and complex.
name: mixture
matrix: ordinary  # or coherent
m: 250
"n": 800
