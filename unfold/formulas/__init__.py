"""Equations that both a layer and its kernel evaluate: on tensors, with gradients, or compiled for single floats.

So they use only arithmetic, comparisons, `&`, `|`, `~`, each other, and the torch functions in `floats.TWINS`.
Their numbers are never indices: a kernel turns each into a float of its own precision.
"""

from typing import Any

Scalar = Any  # a float, or a tensor that broadcasts against (batch, 1, 1)
Entry = Any  # one entry of a vector, or a tensor of all of them
