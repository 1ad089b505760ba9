"""What a solver is given: y, A and perhaps the noise variance. Never the true x."""

from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import abs2, energy, in_double, or_one, rows_of, squared_norm, total
from unfold.operators.base import Operator


class Measurement(NamedTuple):
    """y = A x + w, in the user's units or, after `normalised`, in units that suit a layer."""

    y: Tensor  # (batch, snapshots, M)
    operator: Operator  # the sensing matrix after the dictionary
    noise_var: Tensor | None = None  # (1 or batch, 1, 1)
    dictionary: Operator | None = None
    unit: Tensor | None = None  # (batch, 1, 1): what the user's y was divided by

    @property
    def A(self) -> Tensor:
        """The dense form of the operator, (1 or batch, M, N)."""
        return self.operator.dense()

    def known_noise_var(self) -> Tensor:
        if self.noise_var is None:
            raise ValueError("this layer must be told the noise variance: set its needs_noise_var to True")
        return self.noise_var.to(self.y.real.dtype)

    def in_one_precision(self) -> "Measurement":
        """With the noise variance in y's precision. Until y has been scaled, it may need the range of double."""
        return self if self.noise_var is None else self._replace(noise_var=self.known_noise_var())

    def zeros(self) -> Tensor:
        """x = 0."""
        return self.y.new_zeros(*self.y.shape[:2], self.operator.N)

    def full(self, value: float, length: int = 1) -> Tensor:
        """A real constant of shape (batch, 1, length)."""
        return self.y.real.new_full((self.y.shape[0], 1, length), value)

    def residual(self, x: Tensor) -> Tensor:
        return self.y - self.operator(x.to(self.y.dtype))

    def residual_energy(self, x: Tensor) -> Tensor:
        """||y - A x||^2 per snapshot, over all the measurements that the rows stand for."""
        return total(self.operator.row_weight() * energy(self.residual(x)))

    def rows(self, rows: Tensor | slice) -> "Measurement":
        """Some vectors of the batch."""
        y, noise_var, unit = (rows_of(field, rows) for field in (self.y, self.noise_var, self.unit))
        return Measurement(y, self.operator.of_vectors(rows), noise_var, self.dictionary, unit)  # type: ignore[arg-type]

    def divided(self, unit: Tensor) -> "Measurement":
        """y in multiples of `unit`. A unit of 0 marks y = 0, and makes the answer 0."""
        divisor = or_one(unit)
        noise_var = None if self.noise_var is None else self.noise_var / in_double(divisor) ** 2
        unit = unit if self.unit is None else unit * self.unit
        return self._replace(y=self.y / divisor, noise_var=noise_var, unit=unit)

    def normalised(self, power: float = 1.0, each_column: bool = False) -> "Measurement":
        """Scaled so that ||A||_F^2 = N, and so that y suggests a mean |x_n|^2 of `power`."""
        largest = or_one(self.y.abs().amax((1, 2), keepdim=True))  # first, or squares may overflow
        unit = largest * (squared_norm(self.y / largest) / (power * self.operator.N)).sqrt()
        return self._replace(operator=self.operator.normalised(each_column)).divided(unit)

    def rotated(self, trust_null_space: bool = False) -> "Measurement":
        """U^H y = Phi x + U^H w: the same problem with orthogonal rows."""
        return self.in_basis(*self.operator.rotation(trust_null_space))

    def in_basis(self, U: Operator, Phi: Operator) -> "Measurement":
        """For A = U Phi with orthonormal columns in U. A further row of Phi takes the RMS of the rest of y."""
        whole = self.y.to(U.dtype)
        y = U.H(whole)
        if U.N < Phi.M:
            outside = total(abs2(whole - U(y))) / Phi.row_weight()[..., -1:].clamp_min(1)
            y = torch.cat([y, outside.clamp_min(1e-30 if U.dtype == self.y.dtype else 1e-300).sqrt()], -1)
        return self._replace(y=y.to(self.y.dtype), operator=Phi)

    def whitened(self) -> "Measurement":
        """Unit columns, rotated, and at unit power."""
        measurement = self._replace(operator=self.operator.normalised(True))
        return measurement.divided(self.y.abs().amax((1, 2), keepdim=True)).rotated().at_unit_power()

    def at_unit_power(self) -> "Measurement":
        """A rotated measurement, scaled to a mean |x_n|^2 near 1."""
        return self.divided(total(self.operator.power_weights() * energy(self.y)).sqrt())

    def in_double(self) -> "Measurement":
        y = in_double(self.y)
        return self._replace(y=y, operator=self.operator.to(y.dtype))

    def coefficients(self, x: Tensor) -> Tensor:
        """A layer's x in the user's units."""
        x = x if self.unit is None else x * self.unit
        return x if self.operator.unit is None else x / self.operator.unit

    def signal(self, x: Tensor) -> Tensor:
        """The user's signal from a layer's x."""
        x = self.coefficients(x)
        return x if self.dictionary is None else self.dictionary(x)
