"""A problem: an operator, signals and noise, from which batches are drawn."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unfold.algebra import abs2, in_double, product
from unfold.errors import require
from unfold.machine.arithmetic import plain_arithmetic
from unfold.measurement import Measurement
from unfold.models import Facts
from unfold.priors import Prior, bernoulli_gaussian
from unfold.problems import seeds
from unfold.problems.given import noted, own_parts
from unfold.problems.mixture import Mixture
from unfold.problems.sensor import Sensor
from unfold.problems.signals import Sources, signals_for
from unfold.problems.source import Batch, Source
from unfold.settings.config import MATRIX_KEYS, ProblemConfig, problem_config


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
        require(isinstance(prior, Prior | None), "prior must come from unfold.ternary, unfold.discrete or the like")
        super().__init__(config := noted(_configured(config, changes), A, prior, signals), seed)
        clash = prior is not None and changes.get("activity") not in (None, prior.activity)
        require(not clash, "the activity is part of your own prior")
        true_A, A = earlier.kept_under(config) if earlier and A is None else (A, None)
        own = own_parts(config, true_A, D, prior, signals)
        self._from_python = {"prior": prior, "signals": signals, "D": None if D is None else own.D}

        self.sensor = sensor = Sensor(config, self.seed, own, A)
        require((entry := sensor.entry()) > 0, "the matrix is all zeros")
        self.signals = signals = signals_for(config, own, sensor.N)
        power = sensor.power(signals.prior) if signals.prior else self._measured_power()
        noise_var = config.noise_var or 0.0 if config.snr_db is None else power * 10 ** (-config.snr_db / 10)

        self.A, self.true_A, self.dictionary = sensor.A, sensor.true_A, sensor.dictionary
        self.sparse = signals.prior is not None
        self.capturable = signals.capturable and not (config.redraw or config.mismatch_redraw)
        self.matrix_per_batch = config.mismatch_redraw and not config.redraw
        variance = power / (config.activity * sensor.N * entry**2)  # for a stand-in prior of the right power
        self.facts = Facts(
            M=sensor.M,
            N=sensor.N,
            is_complex=sensor.dtype.is_complex,
            fixed_matrix=not config.redraw,
            entry=entry,
            prior=signals.prior or prior or bernoulli_gaussian(config.activity, variance),
            non_zeros=signals.count,
            grid=sensor.grid,
            wraps=config.dictionary in ("dft", "steering"),
            shape=own.shape,
            snapshots=config.snapshots,
            noise_var=noise_var,
            separated=isinstance(signals, Sources),
            fingerprint=signals.fingerprint,
            test_examples=signals.test_examples,
            trained_on=signals.trained_on,
        )

    def changed(self, **changes: Any) -> "Problem":
        """The same problem with other settings. It keeps its matrices unless a change is about them."""
        earlier = Matrices(self.config, self.true_A, self.A)
        return Problem(self.config, self.seed, earlier=earlier, **self._from_python, **changes)

    def draw(self, count: int, generator: torch.Generator, stream: str = seeds.TRAIN) -> Batch:
        """Fresh signals and noise, on the generator's device."""
        return self._draw(count, generator, stream, self.facts.noise_var)

    @plain_arithmetic()
    def _draw(self, count: int, generator: torch.Generator, stream: str, noise_var: float) -> Batch:
        sensor, sparse = self.sensor, self.signals.prior is not None
        true_A, operator, dictionary = sensor.draw(count, generator)
        shape = (count, self.config.snapshots, sensor.N if sparse else true_A.shape[-1])
        drawn, example = self.signals.draw(shape, sensor.dtype, generator, stream)
        signal = dictionary(drawn) if sparse and dictionary else drawn
        y = product(true_A, signal)
        y = torch.add(y, seeds.gaussian(y.shape, y.dtype, generator), alpha=math.sqrt(noise_var))
        told = torch.full((1, 1, 1), noise_var, dtype=torch.float64, device=generator.device)
        measurement = Measurement(y, operator, None, dictionary)
        return Batch(measurement, signal, drawn if sparse else None, true_A, told, example=example)

    def _measured_power(self) -> float:
        """The mean of |A signal|^2, from 2000 signals."""
        generators = (seeds.generator_of(self.seed, seeds.CALIBRATION, round) for round in range(8))
        batches = (self._draw(250, generator, seeds.CALIBRATION, 0.0) for generator in generators)
        power = torch.stack([abs2(in_double(batch.measurement.y)).mean() for batch in batches]).mean().item()
        require(power > 0, "the signals, as measured by the matrix, are all zeros")
        return power


def _configured(config: ProblemConfig | str, changes: dict[str, Any]) -> ProblemConfig:
    require(isinstance(config, ProblemConfig | str), "a Problem starts with the name of a preset: give a matrix as A=")
    return (problem_config(config) if isinstance(config, str) else config).changed(**changes)
