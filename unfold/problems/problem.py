"""A problem: a matrix, a source of signals and a noise level, from which batches are drawn."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unfold.algebra import abs2, energy, rows_of, times, wide
from unfold.config import ProblemConfig, problem_config
from unfold.dictionary import DICTIONARIES, Dictionary
from unfold.errors import require, require_choice
from unfold.files import read_array
from unfold.inputs import as_tensor, require_finite
from unfold.layers.base import Layer
from unfold.limits import require_memory
from unfold.matrix import Matrix
from unfold.measurement import Measurement
from unfold.models import Setting
from unfold.priors import Prior, bernoulli_gaussian, ternary
from unfold.problems import seeds, signals
from unfold.problems.matrices import draw_matrices, gaussian, with_error

SIGNALS = ("bernoulli_gaussian", "ternary", "sources", "multipath")
OWN_PRIOR, OWN_SIGNALS = "own_prior", "own_signals"  # what a stored config says of those given in Python


class Batch(NamedTuple):
    measurement: Measurement
    signal: Tensor  # (batch, snapshots, N)
    x: Tensor | None  # its sparse coefficients, if it was made from them
    true_A: Tensor  # the sensing matrix that made y
    noise_var: Tensor
    groups: int = 1  # runs of vectors whose errors are comparable

    def rows(self, rows: slice) -> "Batch":
        signal, x, true_A, noise_var = (
            rows_of(part, rows) for part in (self.signal, self.x, self.true_A, self.noise_var)
        )
        return Batch(self.measurement.rows(rows), signal, x, true_A, noise_var)  # type: ignore[arg-type]

    def seen_by(self, layer: Layer) -> Measurement:
        """The measurement as `layer` prepares it, with the noise variance if it must be told."""
        told = self.measurement._replace(noise_var=self.noise_var)
        return layer.prepare(told if layer.needs_noise_var else self.measurement)


class Source:
    """What training and evaluation need of a problem."""

    config: ProblemConfig
    seed: int
    setting: Setting
    A: Tensor | None = None  # the sensing matrix that solvers are given, if there is a fixed one
    true_A: Tensor | None = None
    dictionary: Dictionary | None = None
    capturable = False  # whether `draw` can be replayed in a CUDA graph
    sparse = True  # whether signals are made from sparse coefficients with the setting's prior
    fingerprint = ""
    largest_batch = 2**40

    def draw(self, count: int, generator: torch.Generator, stream: str = seeds.TRAIN) -> Batch:
        raise NotImplementedError

    def batches(self, stream: str, total: int, size: int, device: torch.device | str = "cpu") -> Iterator[Batch]:
        """`total` vectors of one stream, `size` at a time. The same arguments give the same vectors."""
        size = min(size, self.largest_batch)
        for round, first in enumerate(range(0, total, size)):
            yield self.draw(min(size, total - first), seeds.generator_of(self.seed, stream, round, device), stream)

    def examples(self, count: int, device: torch.device | str = "cpu") -> Tensor:
        """Training signals, to fit statistics to."""
        return torch.cat([batch.signal for batch in self.batches(seeds.CALIBRATION, count, 250, device)])

    def mean_energy(self) -> Tensor:
        """E|x_n|^2 of the training signals, with x = D^H signal."""
        examples = wide(self.examples(2000))
        return energy(self.dictionary.analyse(examples) if self.dictionary else examples).mean((0, 1))


class Problem(Source):
    """y = A D x + w, as a preset of conf/problem/ or a `ProblemConfig`, with any of its settings changed by keyword.

    `A`, the dictionary `D`, `prior` and `signals` take the place of the generated ones. `signals` is an array of
    examples, a function `(count, generator) -> batch` or an endless iterator over batches. `given_A` is the matrix
    with its error, under a mismatch.
    """

    def __init__(
        self,
        config: ProblemConfig | str = "bernoulli_gaussian",
        seed: int = 0,
        *,
        A: Any = None,
        prior: Prior | None = None,
        signals: Any = None,
        given_A: Tensor | None = None,
        D: Any = None,
        **changes: Any,
    ) -> None:
        self.config = config = (problem_config(config) if isinstance(config, str) else config).changed(**changes)
        self.seed, self.own_prior = seed, prior
        self._on_device: dict[torch.device, tuple[Tensor, Matrix, Dictionary | None]] = {}
        if signals is not None or prior is not None:
            config.signal = OWN_PRIOR if signals is None else OWN_SIGNALS
        elif config.signal_file is None:
            own = config.signal in (OWN_PRIOR, OWN_SIGNALS)
            require(not own, "these signals were given in Python: pass that problem, or name a problem.signal_file")
            require_choice("problem.signal", config.signal, SIGNALS)
        self.own_signals, self.own_D = signals, D

        A = _matrix(config.matrix_file if A is None else A, "the matrix")
        self.own_A = A is not None
        require(A is None or not config.redraw, "problem.redraw cannot be set for your own matrix")
        own_dictionary = _matrix(config.dictionary_file if D is None else D, "the dictionary")
        signals = read_array(config.signal_file) if signals is None and config.signal_file else signals
        size = A.shape[1] if A is not None else None if own_dictionary is None else len(own_dictionary)
        examples, shape = _examples(signals, config, size)
        M, length = config.m if A is None else len(A), math.prod(shape)
        require(size in (None, length), f"the matrix takes signals of {size} entries, but they are {shape}")

        parts = [part for part in (A, own_dictionary, examples) if part is not None]
        is_complex = config.complex or any(part.is_complex() for part in parts) or bool(prior and prior.is_complex)
        is_complex |= config.dictionary in ("dft", "steering") or (A is None and config.matrix != "gaussian")
        is_complex |= signals is None and config.signal == "multipath"
        self.dtype = torch.complex64 if is_complex else torch.float32
        atoms = length * (config.oversampling ** len(shape) if config.dictionary else 1)
        factors = config.oversampling * sum(side**2 for side in shape) if config.dictionary else 0
        require_memory(10 * (M * atoms + factors) * self.dtype.itemsize, f"a {M}x{atoms} problem")

        self.dictionary = _dictionary(config, shape, own_dictionary, self.dtype)
        grid = self.dictionary.grid if self.dictionary else shape
        self._sizes = replace(config, m=M, n=length)
        self._choose_matrices(A, given_A)
        N = math.prod(grid)
        count = max(1, round(config.activity * N)) if config.exact_count or config.signal == "sources" else None
        prior = prior or (ternary if config.signal == "ternary" else bernoulli_gaussian)(config.activity)
        self.signals = _signals(config, signals, examples, prior, count, shape, N)
        self.sparse, self.fingerprint = self.signals.sparse, self.signals.fingerprint
        self.capturable = self.signals.capturable and not (config.redraw or config.mismatch_redraw)

        entry = 1 / math.sqrt(M) if self.A is None else abs2(wide(self._parts("cpu")[1].A)).mean().sqrt().item()
        require(entry > 0, "the matrix is all zeros")
        self.setting = Setting(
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
        )
        self.setting = self._calibrated()

    def changed(self, **changes: Any) -> "Problem":
        """The same problem with other settings. It keeps its matrices unless a change is about them."""
        config = self.config.changed(**changes)
        kept = kept_matrices(self.config, config, self.true_A, self.A)
        require(kept or not self.own_A, f"{', '.join(changes)} cannot be changed for your own matrix")
        require(not self.own_prior or "activity" not in changes, "the activity is part of your own prior")
        return Problem(config, self.seed, prior=self.own_prior, signals=self.own_signals, D=self.own_D, **kept)

    def _choose_matrices(self, A: Tensor | None, given_A: Tensor | None) -> None:
        config = self._sizes
        if config.redraw:
            return
        if A is None:
            wide_dtype = torch.promote_types(self.dtype, torch.float64)
            A = draw_matrices(config, 1, wide_dtype, seeds.generator_of(self.seed, seeds.MATRIX))[0]
        self.A = self.true_A = A.detach().to("cpu", self.dtype, copy=True)
        if given_A is not None and config.mismatch:
            self.A = given_A.to(self.dtype)
        elif config.mismatch and not config.mismatch_redraw:
            self.A = with_error(self.true_A, config.mismatch, seeds.generator_of(self.seed, seeds.MISMATCH))

    def _parts(self, device: torch.device | str) -> tuple[Tensor, Matrix, Dictionary | None]:
        """The true matrix, the solvers' matrix and the dictionary on one device."""
        device = torch.device(device)
        if device not in self._on_device:
            nothing = torch.zeros(0, 0, dtype=self.dtype)
            true_A, A = ((nothing if A is None else A).to(device)[None] for A in (self.true_A, self.A))
            dictionary = self.dictionary and self.dictionary.to(device)
            matrix = Matrix(dictionary.behind(A) if dictionary and self.A is not None else A)
            self._on_device[device] = true_A, matrix, dictionary
        return self._on_device[device]

    def _calibrated(self) -> Setting:
        """The setting with its noise variance and, for signals that have no prior, one of the right power."""
        setting, config, prior = self.setting, self.config, self.setting.prior
        if self.sparse and self.true_A is not None:
            A = wide(self.dictionary.behind(self.true_A) if self.dictionary else self.true_A)
            power = (prior.var * abs2(A).sum() + abs(prior.mean) ** 2 * abs2(A.sum(1)).sum()).item() / setting.M
        elif self.sparse:
            power = prior.activity * prior.active_power * setting.N / setting.M
        else:
            clean = [abs2(wide(batch.measurement.y)).mean() for batch in self.batches(seeds.CALIBRATION, 2000, 250)]
            power = torch.stack(clean).mean().item()
            require(power > 0, "the signals, as measured by the matrix, are all zeros")
            variance = power / (config.activity * setting.N * setting.entry**2)
            prior = self.own_prior or bernoulli_gaussian(config.activity, variance)
        noise_var = config.noise_var if config.snr_db is None else power * 10 ** (-config.snr_db / 10)
        return setting._replace(prior=prior, noise_var=float(noise_var or 0))

    def draw(self, count: int, generator: torch.Generator, stream: str = seeds.TRAIN) -> Batch:
        """Fresh signals and noise, on the generator's device."""
        config, setting = self._sizes, self.setting
        true_A, matrix, dictionary = self._parts(generator.device)
        if config.redraw:
            true_A = draw_matrices(config, count, self.dtype, generator)
        if config.redraw or config.mismatch_redraw:
            A = with_error(true_A, config.mismatch, generator) if config.mismatch else true_A
            matrix = Matrix(dictionary.behind(A) if dictionary else A)

        shape = (count, config.snapshots, setting.N if self.sparse else config.n)
        drawn = self.signals.draw(shape, self.dtype, generator, stream)
        signal = dictionary.synthesise(drawn) if self.sparse and dictionary else drawn
        y = times(true_A, signal)
        y = torch.add(y, gaussian(tuple(y.shape), self.dtype, generator), alpha=math.sqrt(setting.noise_var))
        noise_var = torch.full((1, 1, 1), setting.noise_var, dtype=torch.float64, device=y.device)
        return Batch(
            Measurement(y, matrix, None, dictionary), signal, drawn if self.sparse else None, true_A, noise_var
        )


def kept_matrices(old: ProblemConfig, new: ProblemConfig, true_A: Tensor | None, A: Tensor | None) -> dict[str, Any]:
    """The arguments of `Problem` that carry matrices over from `old` settings, unless the `new` ones ask for others."""
    keys = ("m", "n", "complex", "matrix", "matrix_file", "kappa", "power_profile", "redraw", "shape")
    if any(getattr(old, key) != getattr(new, key) for key in keys):
        return {}
    same_error = (old.mismatch, old.mismatch_redraw) == (new.mismatch, new.mismatch_redraw)
    return {"A": true_A, "given_A": A if same_error else None}


def _matrix(source: Any, name: str) -> Tensor | None:
    if source is None:
        return None
    matrix = as_tensor(read_array(source) if isinstance(source, str) else source, name)
    require(matrix.dim() == 2 and matrix.numel(), f"{name} must have two axes, but it is {tuple(matrix.shape)}")
    require_finite(matrix, name)
    return matrix


def _examples(source: Any, config: ProblemConfig, size: int | None) -> tuple[Tensor | None, tuple[int, ...]]:
    """The user's examples as (count, snapshots, entries), if there are any, and the shape of one signal."""
    shape = tuple(config.shape or [size or config.n])
    if source is None or isinstance(source, Callable | Iterator):  # type: ignore[arg-type]
        return None, shape
    examples = as_tensor(source, "the signals").detach().cpu()
    require_finite(examples, "the signals")
    examples = signals.examples_first(examples, config, size and size * config.snapshots)
    if config.snapshots > 1:
        fits = examples.dim() > 2 and examples.shape[1] == config.snapshots
        require(fits, f"each example must be ({config.snapshots} snapshots, ...), not {tuple(examples.shape[1:])}")
    own = tuple(side for side in examples.shape[1 + (config.snapshots > 1) :] if side > 1) or (1,)
    if config.shape:
        fits = own == shape or own == (math.prod(shape),)
        require(fits, f"the examples are {own}, but problem.shape is {list(shape)}")
    return examples.reshape(len(examples), config.snapshots, -1), shape if config.shape else own


def _dictionary(
    config: ProblemConfig, shape: tuple[int, ...], own: Tensor | None, dtype: torch.dtype
) -> Dictionary | None:
    if own is not None:
        fits = len(own) == math.prod(shape)
        require(fits, f"the dictionary's atoms are its columns and have {len(own)} entries, but a signal is {shape}")
        return Dictionary((own.to(dtype),))
    if config.dictionary is None:
        require(config.oversampling == 1, "problem.oversampling needs a problem.dictionary")
        return None
    require_choice("problem.dictionary", config.dictionary, DICTIONARIES)
    return Dictionary(tuple(DICTIONARIES[config.dictionary](side, config.oversampling).to(dtype) for side in shape))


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
