"""Plain float64 NumPy versions of the papers' solvers, which the layers are tested against."""
