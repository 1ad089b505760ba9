"""Monte Carlo comparison of networks, classical solvers and bounds on the same vectors."""
