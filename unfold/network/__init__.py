"""A fixed list of layers, and how it is stored."""
