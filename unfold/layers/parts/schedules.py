"""Which coordinates sequential VAMPire updates, and in which order (Sippel and Fischer, sections III-B and III-C)."""

from typing import NamedTuple

import torch
from torch import Tensor

from unfold.errors import require, require_choice
from unfold.layers.parts.sequential import argsort

ORDERS = ("natural", "random", "ascending", "descending")
CHOICES = ("highest", "draw", "counter_low", "counter_high", "lowest")
SINGLE_RULES = {"minv": "counter_low", "maxv": "counter_high", "rv": "draw"}


class Tally(NamedTuple):
    counters: Tensor  # (batch, N): how often each coordinate was updated, the c_j of (18)
    seed: Tensor  # (batch, 1): each vector's own, so that its draws do not depend on its batch


class Schedule:
    """The indices of one outer iteration, from the posterior variances Phi_jj of the linear stage.

    `name` is one of `ORDERS`, for a pass over all coordinates or over a `subset` of so many, picked by `choice`.
    Or it is minv, maxv, rv or an alternation such as "minv+maxv", which update one coordinate per outer iteration.
    """

    def __init__(self, name: str = "ascending", subset: int | None = None, choice: str = "counter_low") -> None:
        require_choice("choice", choice, CHOICES)
        require(subset is None or (isinstance(subset, int) and subset > 0), f"subset must be 1 or more, not {subset}")
        if name in ORDERS:
            self.order, self.subset, self.choices = name, subset, [choice]
        else:
            for rule in str(name).split("+"):
                require_choice("schedule", rule, [*SINGLE_RULES] if "+" in str(name) else [*ORDERS, *SINGLE_RULES])
            require(subset in (None, 1), f"schedule {name} updates one coordinate at a time, so subset cannot be set")
            self.order, self.subset, self.choices = "natural", 1, [SINGLE_RULES[rule] for rule in name.split("+")]
        self.needs_variances = self.subset is not None or self.order in ("ascending", "descending")

    def length(self, N: int) -> int:
        require((self.subset or N) <= N, f"subset={self.subset} is more than the N={N} coordinates")
        return self.subset or N

    def __call__(self, variances: Tensor, tally: Tally) -> Tensor:
        """Indices (batch, T) from variances (batch, N)."""
        batch, N = tally.counters.shape
        if self.length(N) == N:
            indices = torch.arange(N, device=variances.device).expand(batch, N)
        else:
            indices = self._choose(self.choices[0], variances, tally)
            turn = tally.counters.sum(-1, keepdim=True) % len(self.choices)
            for position, choice in enumerate(self.choices[1:], 1):
                indices = torch.where(turn == position, self._choose(choice, variances, tally), indices)
        if self.order == "natural":
            return indices if self.subset in (None, 1) else indices.sort().values
        key = _uniform(tally, 1) if self.order == "random" else variances
        key = key if self.subset is None else key.gather(1, indices)
        places = argsort(-key if self.order == "descending" else key)
        return places if self.subset is None else indices.gather(1, places)

    def _choose(self, choice: str, variances: Tensor, tally: Tally) -> Tensor:
        score = -variances if choice in ("lowest", "counter_low") else variances
        if choice == "draw":  # the first to arrive in a race of exponential clocks: (17), without replacement
            score = variances / -_uniform(tally, 0).log()
        elif choice.startswith("counter"):  # (18): the least used coordinates come first, whatever their variance
            behind = tally.counters - tally.counters.amin(-1, keepdim=True)
            score = score - 2 * variances.amax(-1, keepdim=True) * behind
        return score.argmax(-1, keepdim=True) if self.subset == 1 else score.topk(self.length(score.shape[1])).indices


def start_tally(y: Tensor, N: int) -> Tally:
    """No updates yet, and a seed from the leading digits of y."""
    digits = (y.detach().real.flatten(1).float().frexp().mantissa * 256).long()
    seed = _mix(digits + 1024 * torch.arange(digits.shape[1], device=y.device)).sum(-1, keepdim=True)
    return Tally(torch.zeros(y.shape[0], N, dtype=torch.int32, device=y.device), seed)


def _uniform(tally: Tally, stream: int) -> Tensor:
    """Numbers in (0, 1) that are a pure function of a vector's seed and its updates so far."""
    counters = tally.counters
    start = _mix(tally.seed + 2 * counters.sum(-1, keepdim=True) + stream)
    bits = _mix(start + torch.arange(counters.shape[1], device=counters.device))
    return ((bits >> 9) + 0.5) / 2**23


def _mix(value: Tensor) -> Tensor:
    """A 32-bit integer hash: two rounds of shift, xor and multiply."""
    value = value & 0xFFFFFFFF
    for _ in range(2):
        value = ((value ^ (value >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return value ^ (value >> 16)
