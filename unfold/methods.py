"""The untrained solvers by name. Each is one layer with its default slots, repeated."""

import inspect
from collections.abc import Callable
from typing import Any

from unfold.errors import require, require_choice, require_option
from unfold.layers.amp import Amp
from unfold.layers.amp_sbl import AmpSbl
from unfold.layers.base import Layer
from unfold.layers.exact_sbl import ClassicalSbl, EmStep, MacKayStep
from unfold.layers.ista import Ista, LassoThreshold
from unfold.layers.lmmse import Lmmse
from unfold.layers.omp import Omp
from unfold.layers.parts.crossovers import named_crossover
from unfold.layers.parts.schedules import Schedule
from unfold.layers.save_sbl import SaveSbl
from unfold.layers.seq_vampire import SequentialVampire
from unfold.layers.uamp_sbl import UampSbl
from unfold.layers.vamp import Vamp
from unfold.layers.vampire import Vampire
from unfold.priors import Prior


def _ep(prior: Prior, complex_data: bool, negative: str = "auto") -> Layer:
    require_choice("rule for negative variances", negative, ("auto", "keep", "abs", "bounded"))
    return Vampire(named_crossover(negative, prior, complex_data, printed="keep"))


def _vampire(prior: Prior, complex_data: bool, crossover: str = "auto") -> Layer:
    return Vampire(named_crossover(crossover, prior, complex_data))


def _seq_vampire(
    prior: Prior,
    complex_data: bool,
    schedule: str = "ascending",
    subset: int | None = None,
    choice: str = "counter_low",
    inner_iterations: int | None = None,
    crossover: str = "auto",
) -> Layer:
    rule = named_crossover(crossover, prior, complex_data)
    return SequentialVampire(rule, Schedule(schedule, subset, choice), inner_iterations=inner_iterations)


# A builder's arguments are the method's options, and `complex_data` where it matters.
METHODS: dict[str, Callable[..., Layer]] = {
    "amp_sbl": lambda start="data": AmpSbl(start),
    "save_sbl": lambda start="data": SaveSbl(start),
    "uamp_sbl": lambda start="data": UampSbl(start),
    "em_sbl": lambda start="data": ClassicalSbl(EmStep(), start),
    "mackay_sbl": lambda start="data": ClassicalSbl(MacKayStep(), start),
    "vamp": lambda prior=None, normalise=True, step=None: Vamp(prior, normalise, step),
    "ep": _ep,
    "vampire": _vampire,
    "seq_vampire": _seq_vampire,
    "amp": lambda prior=None: Amp(prior),
    "ista": lambda penalty=None: Ista(LassoThreshold(penalty)),
    "fista": lambda penalty=None: Ista(LassoThreshold(penalty), momentum=True),
    "omp": lambda: Omp(),
    "lmmse": lambda prior=None: Lmmse(prior),
}
TOLD_THE_PRIOR = ("vamp", "ep", "vampire", "seq_vampire", "lmmse")  # in comparisons
OPTION_TYPES = {"prior": Prior | None, "normalise": bool, "step": float | None, "penalty": float | None}


def solver(method: str, complex_data: bool, **options: Any) -> Layer:
    """The layer of an untrained method."""
    require_choice("method", method, METHODS)
    parameters = inspect.signature(METHODS[method]).parameters
    known = [name for name in parameters if name != "complex_data"]
    for name in options:
        require(name in known, f"{method} has no option {name!r}: it takes {', '.join(known) or 'none'}")
        require_option(f"{name} of {method}", options[name], OPTION_TYPES.get(name, str | int | None))
    for name in known:
        missing = parameters[name].default is inspect.Parameter.empty and options.get(name) is None
        require(not missing, f"{method} needs a {name}, such as prior=unfold.ternary(0.05)")
    if "complex_data" in parameters:
        options["complex_data"] = complex_data
    return METHODS[method](**options)
