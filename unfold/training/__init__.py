"""Layer-wise and joint training. Only `ranks` imports Lightning."""
