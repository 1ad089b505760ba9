"""The three commands. Only this package imports Hydra."""
