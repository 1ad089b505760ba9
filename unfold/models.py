"""The trainable models by name: which layer, and what is plugged into its slots. Their options are in conf/model/."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from unfold.errors import checked_call, require, require_choice
from unfold.layers.amp import Amp
from unfold.layers.amp_sbl import AmpSbl, PowerLawUpdate
from unfold.layers.base import Layer
from unfold.layers.exact_sbl import ExactSbl, LearnedStep
from unfold.layers.ista import Ista
from unfold.layers.parts.crossovers import Crossover
from unfold.layers.parts.m_step import Neighbours, PowerLaw, PowerLawGains, Profile
from unfold.layers.parts.schedules import Schedule
from unfold.layers.seq_vampire import SequentialVampire
from unfold.layers.slots import Delta, LearnedGains, Ridge, Slot
from unfold.layers.vamp import Vamp
from unfold.layers.vamp_sbl import VampSbl
from unfold.layers.vampire import Vampire
from unfold.priors import Prior, bernoulli_gaussian


class Facts(NamedTuple):
    """What a model may know of its problem."""

    M: int
    N: int
    is_complex: bool
    fixed_matrix: bool  # only then can A_t and B_t be learned
    entry: float  # the RMS entry of the matrix
    prior: Prior
    non_zeros: int | None  # if their number is the same in every signal
    grid: tuple[int, ...]  # how the N coordinates are laid out
    wraps: bool
    shape: tuple[int, ...]  # of one signal
    snapshots: int
    noise_var: float
    separated: bool = False  # whether non-zeros are never neighbours
    fingerprint: str = ""  # of the user's examples
    test_examples: int = 0  # of those, the last so many were never trained or validated on
    trained_on: str = ""  # a digest of each of the others, to know them in another file

    @classmethod
    def plain(cls, M: int, N: int, fixed_matrix: bool) -> "Facts":
        """Real data of this size, of which nothing else is known."""
        return cls(M, N, False, fixed_matrix, M**-0.5, bernoulli_gaussian(0.1), None, (N,), False, (N,), 1, 0.0)


def _delta(facts: Facts, wanted: bool, rows: int, columns: int, normalised: bool = True) -> Delta | None:
    unit = 1 / math.sqrt(facts.M) if normalised else facts.entry
    return Delta(rows, columns, facts.is_complex, unit) if wanted and facts.fixed_matrix else None


def _matrices(facts: Facts, learn_A: bool, learn_B: bool, normalised: bool = True) -> dict[str, Any]:
    M, N = facts.M, facts.N
    return {"A": _delta(facts, learn_A, M, N, normalised), "B": _delta(facts, learn_B, N, M, normalised)}


def _ridge(ridge: float) -> Ridge:
    require(0 < ridge < math.inf, f"model.ridge must be above 0, not {ridge}")
    return Ridge(ridge)


def _m_step(facts: Facts, neighbours: int, profile: bool) -> PowerLaw:
    structure: list[nn.Module] = [Profile(facts.N)] if profile else []
    if neighbours:
        require(len(facts.grid) <= 2, f"model.neighbours needs a 1-D or 2-D grid, not {facts.grid}")
        require(neighbours < min(facts.grid), f"model.neighbours={neighbours} is too wide for a {facts.grid} grid")
        structure.append(Neighbours(facts.grid, facts.wraps, neighbours))
    if not structure:
        return PowerLaw()
    degrees = facts.snapshots * (2 if facts.is_complex else 1)
    gentle = PowerLawGains(odds_per_degree=0.1 / degrees, width=1.0, exponent=1.5 / degrees, floor=0.01)
    return PowerLaw(gentle, tuple(structure))


def lamp_sbl(facts: Facts, learn_A: bool, learn_B: bool, ridge: float, neighbours: int, profile: bool) -> Layer:
    update, matrices = PowerLawUpdate(_m_step(facts, neighbours, profile)), _matrices(facts, learn_A, learn_B)
    return AmpSbl("columns", B_start=_ridge(ridge), update=update, gains=LearnedGains, **matrices)


def lamp_sbl_sparse(facts: Facts, ridge: float, cut: float) -> Layer:
    require(0 < cut < 1, f"model.cut must lie in (0, 1), not {cut}")
    return AmpSbl("columns", B_start=_ridge(ridge), update=PowerLawUpdate(PowerLaw(cut=cut)), gains=LearnedGains)


def lamp_sbl_paper(facts: Facts, learn_A: bool, learn_B: bool, start: str) -> Layer:
    return AmpSbl(start, **_matrices(facts, learn_A, learn_B, normalised=start != "paper"))


def vamp_sbl(facts: Facts, hidden: int, neighbours: int, profile: bool) -> Layer:
    return VampSbl(_m_step(facts, neighbours, profile), hidden)


def exact_sbl(facts: Facts, hidden: int, start: str = "whitened") -> Layer:
    return ExactSbl(LearnedStep(hidden), start)


def _site_slots(facts: Facts, learn_A: bool, learn_B: bool, crossover: str, count: bool) -> dict[str, Any]:
    return {
        "crossover": Crossover(crossover, facts.prior, facts.is_complex),
        "gains": LearnedGains,
        "count": facts.non_zeros if count else None,
        **_matrices(facts, learn_A, learn_B, normalised=False),
    }


def vampire(facts: Facts, learn_A: bool, learn_B: bool, crossover: str, count: bool) -> Layer:
    return Vampire(**_site_slots(facts, learn_A, learn_B, crossover, count))


def seq_vampire(
    facts: Facts,
    learn_A: bool,
    learn_B: bool,
    crossover: str,
    count: bool,
    schedule: str,
    subset: int | None,
    choice: str,
) -> Layer:
    slots = _site_slots(facts, learn_A, learn_B, crossover, count)
    return SequentialVampire(schedule=Schedule(schedule, subset, choice), refresh=True, **slots)


def lvamp(facts: Facts) -> Layer:
    return Vamp(facts.prior, gains=LearnedGains)


def lamp(facts: Facts, ridge: float) -> Layer:
    return Amp(facts.prior, _delta(facts, True, facts.N, facts.M), _ridge(ridge), LearnedGains)


def lista(facts: Facts, ridge: float) -> Layer:
    B, S = _delta(facts, True, facts.N, facts.M), _delta(facts, True, facts.N, facts.N)
    return Ista(B=B, B_start=_ridge(ridge), S=S, gains=LearnedGains)


def alista(facts: Facts, position: int, trusted_step: float, trusted_max: float) -> Layer:
    trusted = min(trusted_step * (position + 1), trusted_max, 1.0)
    return Ista(trusted=trusted, B_start=Ridge(1e-6).requires_grad_(False), gains=LearnedGains)


class Model(NamedTuple):
    build: Callable[..., Layer]
    baselines: tuple[str, ...]  # what reports show beside it; the first is its classical solver


MODELS = {
    "lamp_sbl": Model(lamp_sbl, ("amp_sbl", "save_sbl", "vamp")),
    "lamp_sbl_sparse": Model(lamp_sbl_sparse, ("amp_sbl", "omp", "vamp")),
    "lamp_sbl_paper": Model(lamp_sbl_paper, ("amp_sbl", "save_sbl")),
    "vamp_sbl": Model(vamp_sbl, ("uamp_sbl", "vamp", "omp")),
    "exact_sbl": Model(exact_sbl, ("mackay_sbl", "em_sbl", "omp")),
    "vampire": Model(vampire, ("vampire", "vamp", "seq_vampire")),
    "seq_vampire": Model(seq_vampire, ("seq_vampire", "vamp", "vampire")),
    "lvamp": Model(lvamp, ("vamp",)),
    "lamp": Model(lamp, ("amp", "vamp")),
    "lista": Model(lista, ("ista", "fista")),
    "alista": Model(alista, ("ista", "fista")),
}


def baselines(model: dict[str, Any]) -> tuple[str, ...]:
    return MODELS[model["name"]].baselines if model["name"] in MODELS else ("uamp_sbl", "vamp")


def build_layers(
    model: dict[str, Any], depth: int, facts: Facts, custom: Callable[[], Layer] | None = None
) -> list[Layer]:
    """The distinct layers of a network: one if it is tied. `tied_matrices` shares A_t and B_t but not the scalars."""
    options = dict(model)
    name, tied, tied_matrices = options.pop("name"), options.pop("tied"), options.pop("tied_matrices", False)
    require(isinstance(tied, bool) and isinstance(tied_matrices, bool), "model.tied must be true or false")
    if custom is None:
        require_choice("model", name, MODELS)

    def build(position: int) -> Layer:
        known = {"facts": facts, "position": position}
        return custom() if custom else checked_call(name, MODELS[name].build, known, options, "model.")

    with torch.random.fork_rng(devices=[]):  # a user's layer may draw its first weights from the global generator
        torch.default_generator.manual_seed(0)
        layers = [build(position) for position in range(1 if tied else depth)]
    require(isinstance(layers[0], Layer), f"a model must build an unfold.Layer, not {type(layers[0]).__name__}")
    if tied_matrices:
        for layer in layers[1:]:
            for slot, module in layers[0].named_children():
                if isinstance(module, Slot) and module.is_matrix:
                    setattr(layer, slot, module)
    return layers
