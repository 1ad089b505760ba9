"""The untrained solvers by name. Each is one layer with its default slots, repeated."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from unfold.errors import checked_call, require, require_choice
from unfold.layers.amp import Amp
from unfold.layers.amp_sbl import AmpSbl
from unfold.layers.base import Layer
from unfold.layers.exact_sbl import ClassicalSbl, em_step, mackay_step
from unfold.layers.ista import Lasso
from unfold.layers.lmmse import Lmmse
from unfold.layers.omp import Omp
from unfold.layers.parts.crossovers import Crossover
from unfold.layers.parts.schedules import Schedule
from unfold.layers.save_sbl import SaveSbl
from unfold.layers.seq_vampire import SequentialVampire
from unfold.layers.uamp_sbl import UampSbl
from unfold.layers.vamp import Vamp
from unfold.layers.vampire import Vampire
from unfold.priors import Prior


def _amp_sbl(start: str = "data") -> Layer:
    return AmpSbl(start)


def _vamp(prior: Prior | None = None, normalise: bool = True, step: float | None = None) -> Layer:
    return Vamp(prior, normalise, step)


def _ep(prior: Prior, is_complex: bool, negative: str = "auto") -> Layer:
    require_choice("rule for negative variances", negative, ("auto", "keep", "abs", "bounded"))
    return Vampire(Crossover(negative, prior, is_complex, printed="keep"))


def _vampire(prior: Prior, is_complex: bool, crossover: str = "auto") -> Layer:
    return Vampire(Crossover(crossover, prior, is_complex))


def _seq_vampire(
    prior: Prior,
    is_complex: bool,
    schedule: str = "ascending",
    subset: int | None = None,
    choice: str = "counter_low",
    inner_iterations: int | None = None,
    crossover: str = "auto",
) -> Layer:
    rule = Crossover(crossover, prior, is_complex)
    return SequentialVampire(rule, Schedule(schedule, subset, choice), inner_iterations=inner_iterations)


def _amp(prior: Prior | None = None) -> Layer:
    return Amp(prior)


class Method(NamedTuple):
    build: Callable[..., Layer]  # its arguments are the method's options, and `is_complex` where that matters
    depth: int | Callable[[Any, int, int], int]  # to reach its best on ordinary problems; or from its layer, M and N
    prior: Literal["untold", "needed", "helpful", "tuned"] = "untold"  # "tuned": it finds its own unless it is told


METHODS = {
    "amp_sbl": Method(_amp_sbl, 60),
    "save_sbl": Method(SaveSbl, 40),
    "uamp_sbl": Method(UampSbl, 100),
    "em_sbl": Method(partial(ClassicalSbl, em_step), 30),
    "mackay_sbl": Method(partial(ClassicalSbl, mackay_step), 20),
    "vamp": Method(_vamp, 30, "tuned"),
    "ep": Method(_ep, 10, "needed"),
    "vampire": Method(_vampire, 10, "needed"),
    "seq_vampire": Method(_seq_vampire, lambda layer, M, N: 10 * N // layer.schedule.length(N), "needed"),
    "amp": Method(_amp, 40),
    "ista": Method(partial(Lasso, False), 1000),
    "fista": Method(partial(Lasso, True), 300),
    "omp": Method(lambda: Omp(), lambda layer, M, N: max(1, min(M, N) // 2)),
    "lmmse": Method(Lmmse, 1, "helpful"),
}


def solver(method: str, is_complex: bool, /, **options: Any) -> Layer:
    """The layer of an untrained method."""
    require_choice("method", method, METHODS)
    lacking = METHODS[method].prior == "needed" and options.get("prior") is None
    require(not lacking, f"{method} needs a prior, such as prior=unfold.ternary(0.05)")
    return checked_call(method, METHODS[method].build, {"is_complex": is_complex}, options)


def told(method: str, prior: Prior, is_true: bool = True) -> dict[str, Prior]:
    """The options by which a comparison tells a method the prior. One that can tune its own is told only the truth."""
    use = METHODS[method].prior
    return {} if use == "untold" or (use == "tuned" and not is_true) else {"prior": prior}
