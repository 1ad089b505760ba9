"""Layer-wise and joint training. Only `loop` imports Lightning."""
