"""A problem: a matrix, a source of signals and a noise level, from which batches are drawn."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unfold.algebra import abs2, in_double, product
from unfold.errors import require, require_choice
from unfold.files import read_array
from unfold.machine.arithmetic import plain_arithmetic
from unfold.machine.memory import require_memory
from unfold.measurement import Measurement
from unfold.models import Facts
from unfold.operators.base import Operator
from unfold.operators.structured import Kronecker, sensing
from unfold.priors import Prior, bernoulli_gaussian, ternary
from unfold.problems import given, seeds, signals
from unfold.problems.given import OWN
from unfold.problems.matrices import draw_matrices, gaussian, with_error
from unfold.problems.mixture import Mixture
from unfold.problems.source import Batch, Source
from unfold.settings.config import MATRIX_KEYS, OWN_PRIOR, OWN_SIGNALS, ProblemConfig, problem_config

SIGNALS = ("bernoulli_gaussian", "ternary", "sources", "multipath")


class Matrices(NamedTuple):
    """An earlier problem's matrices, with the settings that they came from."""

    config: ProblemConfig
    true_A: Tensor | None
    A: Tensor | None

    def kept_under(self, new: ProblemConfig) -> tuple[Tensor | None, Tensor | None]:
        """Each matrix, or None if the `new` settings ask for another."""
        old, keys = self.config, (*MATRIX_KEYS, "complex", "matrix_file", "shape")
        if any(getattr(old, key) != getattr(new, key) for key in keys):
            return None, None
        same_error = (old.mismatch, old.mismatch_redraw) == (new.mismatch, new.mismatch_redraw)
        return self.true_A, self.A if same_error else None


class Problem(Source):
    """y = A D x + w, as a preset of conf/problem/ or a `ProblemConfig`, with any of its settings changed by keyword.

    `A`, the dictionary `D`, `prior` and `signals` take the place of the generated ones. `signals` is an array of
    examples, a function `(count, generator) -> batch` or an endless iterator over batches. The matrices of an `earlier`
    problem are kept unless the settings ask for others. The preset "mixture" gives a `Mixture`.
    """

    def __new__(cls, config: ProblemConfig | str = "bernoulli_gaussian", seed: int = 0, **options: Any) -> Any:
        if str(options.get("name", getattr(config, "name", config))) != "mixture":
            return super().__new__(cls)
        options.pop("earlier", None)
        for name in ("A", "prior", "signals", "D"):
            require(options.pop(name, None) is None, f"the mixture draws its own problems, so it takes no {name}")
        return Mixture(_configured(config, options), seed)

    @plain_arithmetic()
    def __init__(
        self,
        config: ProblemConfig | str = "bernoulli_gaussian",
        seed: int = 0,
        *,
        A: Any = None,
        prior: Prior | None = None,
        signals: Any = None,
        D: Any = None,
        earlier: Matrices | None = None,
        **changes: Any,
    ) -> None:
        super().__init__(config := _configured(config, changes), seed)
        require(isinstance(prior, Prior | None), "prior must come from unfold.ternary, unfold.discrete or the like")
        if prior is not None:
            require(changes.get("activity", prior.activity) == prior.activity, "the activity is part of your own prior")
            config.activity = prior.activity
        self.own_prior = prior
        self._on_device: dict[torch.device, tuple[Tensor, Operator, Kronecker | None]] = {}
        if signals is not None or prior is not None:
            config.signal = OWN_PRIOR if signals is None else OWN_SIGNALS
        elif config.signal_file is None:
            own = config.signal in (OWN_PRIOR, OWN_SIGNALS)
            require(not own, "these signals were given in Python: pass that problem, or name a problem.signal_file")
            require_choice("problem.signal", config.signal, SIGNALS)
        self.own_signals, self.own_D = signals, given.matrix_from(D, "the dictionary")

        A, given_A = self._existing_matrices(A, earlier)
        own_dictionary = given.matrix_from(config.dictionary_file, "the dictionary") if D is None else self.own_D
        signals = read_array(config.signal_file) if signals is None and config.signal_file else signals
        size = A.shape[1] if A is not None else None if own_dictionary is None else len(own_dictionary)
        examples, shape = given.examples_from(signals, config, size)
        M, length = config.m if A is None else len(A), math.prod(shape)
        require(size in (None, length), f"the matrix takes signals of {size} entries, but they are {shape}")
        given.require_none_ignored(config, M, length)

        parts = [part for part in (A, own_dictionary, examples) if part is not None]
        is_complex = config.complex or any(part.is_complex() for part in parts) or bool(prior and prior.is_complex)
        is_complex |= config.dictionary in ("dft", "steering") or (A is None and config.matrix != "gaussian")
        is_complex |= signals is None and config.signal == "multipath"
        self.dtype = torch.complex64 if is_complex else torch.float32
        atoms = length * (config.oversampling ** len(shape) if config.dictionary else 1)
        factors = config.oversampling * sum(side**2 for side in shape) if config.dictionary else 0
        require_memory(10 * (M * atoms + factors) * self.dtype.itemsize, f"a {M}x{atoms} problem")

        self.dictionary = given.dictionary_from(config, shape, own_dictionary, self.dtype)
        grid = self.dictionary.grid if self.dictionary else shape
        self._sizes = replace(config, m=M, n=length)
        self._choose_matrices(A, given_A)
        N = math.prod(grid)
        count = max(1, round(config.activity * N)) if config.exact_count or config.signal == "sources" else None
        prior = prior or (ternary if config.signal == "ternary" else bernoulli_gaussian)(config.activity)
        prior = prior if count is None else replace(prior, activity=count / N)
        self.signals = _signals(config, signals, examples, prior, count, shape, N)
        self.sparse = self.signals.sparse
        self.capturable = self.signals.capturable and not (config.redraw or config.mismatch_redraw)
        self.matrix_per_batch = config.mismatch_redraw and not config.redraw

        entry = (
            1 / math.sqrt(M) if self.A is None else abs2(in_double(self._parts("cpu")[1].dense())).mean().sqrt().item()
        )
        require(entry > 0, "the matrix is all zeros")
        self.facts = Facts(
            M=M,
            N=N,
            is_complex=is_complex,
            fixed_matrix=not config.redraw,
            entry=entry,
            prior=prior,
            non_zeros=count if self.sparse else None,
            grid=grid,
            wraps=config.dictionary in ("dft", "steering"),
            shape=shape,
            snapshots=config.snapshots,
            noise_var=0.0,
            separated=self.sparse and config.signal == "sources",
            fingerprint=self.signals.fingerprint,
            test_examples=self.signals.test_examples,
            trained_on=self.signals.trained_on,
        )
        self.facts = self._calibrated()

    def changed(self, **changes: Any) -> "Problem":
        """The same problem with other settings. It keeps its matrices unless a change is about them."""
        own = {"prior": self.own_prior, "signals": self.own_signals, "D": self.own_D}
        return Problem(self.config, self.seed, earlier=Matrices(self.config, self.true_A, self.A), **own, **changes)

    def _existing_matrices(self, A: Any, earlier: Matrices | None) -> tuple[Tensor | None, Tensor | None]:
        """The true matrix and the one with its error, each None if it is still to be drawn."""
        config = self.config
        if A is not None:
            require(config.matrix_file is None, "give A or matrix_file, not both")
            config.matrix = OWN
            return given.matrix_from(A, "the matrix"), None
        if earlier is not None and (kept := earlier.kept_under(config))[0] is not None:
            return kept
        lost = config.matrix == OWN and config.matrix_file is None
        require(not lost, "this matrix was given in Python, so its size and kind cannot be changed")
        return given.matrix_from(config.matrix_file, "the matrix"), None

    def _choose_matrices(self, A: Tensor | None, given_A: Tensor | None) -> None:
        config = self._sizes
        if config.redraw:
            return
        if A is None:
            wide_dtype = torch.promote_types(self.dtype, torch.float64)
            A = draw_matrices(config, 1, wide_dtype, seeds.generator_of(self.seed, seeds.MATRIX))[0]
        self.A = self.true_A = A.to(self.dtype, copy=True)
        if given_A is not None and config.mismatch:
            self.A = given_A.to(self.dtype)
        elif config.mismatch and not config.mismatch_redraw:
            self.A = with_error(self.true_A, config.mismatch, seeds.generator_of(self.seed, seeds.MISMATCH))

    def _parts(self, device: torch.device | str) -> tuple[Tensor, Operator, Kronecker | None]:
        """The true matrix, the solvers' matrix and the dictionary on one device."""
        device = torch.device(device)
        if device not in self._on_device:
            nothing = torch.zeros(0, 0, dtype=self.dtype)
            true_A, A = ((nothing if A is None else A).to(device)[None] for A in (self.true_A, self.A))
            dictionary = self.dictionary and self.dictionary.to(device)
            matrix = sensing(A, None if self.A is None else dictionary)
            self._on_device[device] = true_A, matrix, dictionary
        return self._on_device[device]

    def _calibrated(self) -> Facts:
        """The setting with its noise variance and, for signals that have no prior, one of the right power."""
        facts, config, prior = self.facts, self.config, self.facts.prior
        if self.sparse and self.true_A is not None:
            A = in_double(sensing(self.true_A[None], self.dictionary).dense()[0])
            power = (prior.var * abs2(A).sum() + abs(prior.mean) ** 2 * abs2(A.sum(1)).sum()).item() / facts.M
        elif self.sparse:
            power = prior.activity * prior.active_power * facts.N / facts.M
        else:
            clean = [
                abs2(in_double(batch.measurement.y)).mean() for batch in self.batches(seeds.CALIBRATION, 2000, 250)
            ]
            power = torch.stack(clean).mean().item()
            require(power > 0, "the signals, as measured by the matrix, are all zeros")
            variance = power / (config.activity * facts.N * facts.entry**2)
            prior = self.own_prior or bernoulli_gaussian(config.activity, variance)
        noise_var = config.noise_var if config.snr_db is None else power * 10 ** (-config.snr_db / 10)
        return facts._replace(prior=prior, noise_var=float(noise_var or 0))

    @plain_arithmetic()
    def draw(self, count: int, generator: torch.Generator, stream: str = seeds.TRAIN) -> Batch:
        """Fresh signals and noise, on the generator's device."""
        config, facts = self._sizes, self.facts
        true_A, matrix, dictionary = self._parts(generator.device)
        if config.redraw:
            true_A = draw_matrices(config, count, self.dtype, generator)
        if config.redraw or config.mismatch_redraw:
            A = with_error(true_A, config.mismatch, generator) if config.mismatch else true_A
            matrix = sensing(A, dictionary)

        shape = (count, config.snapshots, facts.N if self.sparse else config.n)
        drawn, example = self.signals.draw_numbered(shape, self.dtype, generator, stream)
        signal = dictionary(drawn) if self.sparse and dictionary else drawn
        y = product(true_A, signal)
        y = torch.add(y, gaussian(tuple(y.shape), self.dtype, generator), alpha=math.sqrt(facts.noise_var))
        noise_var = torch.full((1, 1, 1), facts.noise_var, dtype=torch.float64, device=y.device)
        measurement = Measurement(y, matrix, None, dictionary)
        return Batch(measurement, signal, drawn if self.sparse else None, true_A, noise_var, example=example)


def _configured(config: ProblemConfig | str, changes: dict[str, Any]) -> ProblemConfig:
    require(isinstance(config, ProblemConfig | str), "a Problem starts with the name of a preset: give a matrix as A=")
    return (problem_config(config) if isinstance(config, str) else config).changed(**changes)


def _signals(
    config: ProblemConfig,
    source: Any,
    examples: Tensor | None,
    prior: Prior,
    count: int | None,
    shape: tuple[int, ...],
    N: int,
) -> signals.Signals:
    if examples is not None:
        return signals.Examples(examples, config.validation_examples, config.test_examples)
    if source is not None:
        return signals.FromPython(source)
    if config.signal == "multipath":
        return signals.Multipath(shape)
    return signals.Sources(count, N) if config.signal == "sources" and count else signals.FromPrior(prior, count)
