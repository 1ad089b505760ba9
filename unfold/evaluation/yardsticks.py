"""What a report shows unasked: the support oracle and VAMP's state evolution, or else a fitted LMMSE."""

from collections.abc import Iterator

import torch
from torch import Tensor

from unfold.algebra import abs2, energy, in_double, product
from unfold.evaluation.contenders import HERE, Contender, Estimate, estimate_from
from unfold.layers.parts import gaussian
from unfold.operators.base import Matrix
from unfold.operators.structured import Kronecker, sensing
from unfold.priors import Prior
from unfold.problems import seeds
from unfold.problems.source import Batch, Source


class Oracle(Contender):
    """LMMSE on the true support, with the true matrix and noise. No method beats it on Gaussian non-zeros."""

    label, is_bound, told = "oracle", True, ("prior", "noise", "support")

    def __init__(self, prior: Prior) -> None:
        self.prior = prior

    def workspace(self, M: int, N: int) -> int:
        return 2 * gaussian.workspace(min(N, round(2 * self.prior.activity * N) + 8), M)

    def estimates(self, batch: Batch) -> Iterator[Estimate]:
        assert batch.x is not None
        dictionary, y = batch.measurement.dictionary, in_double(batch.measurement.y)
        A = sensing(batch.true_A, dictionary).dense()
        support = (energy(batch.x) > 0).float()
        chosen, places = support.topk(max(1, int(support.sum(-1).max())))
        columns = in_double(A.expand(len(y), -1, -1).gather(-1, places.expand(-1, A.shape[1], -1))) * chosen
        gram = columns.mH @ columns
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += batch.noise_var.squeeze(1) / self.prior.active_power + 1e-13 * diagonal.real + 1 - chosen.squeeze(1)
        values = torch.linalg.solve_ex(gram, product(columns.mH, y).mT).result.mT.to(batch.x.dtype)
        yield estimate_from(torch.zeros_like(batch.x).scatter(-1, places.expand_as(values), values), batch)


def state_evolution(problem: Source, iterations: int) -> list[float]:
    """The NMSE in dB that matched VAMP reaches by iteration as N grows, for the spectrum of the true matrix.

    It is a limit for large, rotationally invariant matrices. At N = 250 and kappa = 100 it is 1.7 dB optimistic.
    """
    assert problem.true_A is not None
    facts, prior = problem.facts, problem.facts.prior
    squares = Matrix(in_double(problem.true_A)[None]).rotation(False).Phi.row_energy().flatten()
    p_var, curve = squares.new_tensor([prior.var]), []
    for _ in range(iterations):
        passed = (squares / (squares + facts.noise_var / p_var + 1e-300)).sum()
        r_var = (p_var * (facts.N / passed - 1)).clamp_min(1e-14 * prior.var)
        mmse = prior.mmse(r_var, facts.is_complex).clamp_min(1e-20 * prior.var)
        p_var = mmse * r_var / (r_var - mmse).clamp_min(1e-300)
        curve.append(10 * (mmse / (prior.activity * prior.active_power)).log10().item())
    return curve


class FittedLmmse(Contender):
    """LMMSE fitted to the same examples as a network: the baseline that roughly sparse signals must be held against.

    signal = mean + R A^H (A R A^H + noise_var I)^-1 (y - A mean), with the covariance R that validates best.
    The candidates are the sample covariance, shrunk towards its diagonal by several amounts, and a variance profile
    in the problem's dictionary or in the Kronecker basis of the examples' own axes; each with and without the mean.
    """

    label = "fitted_lmmse"
    trained = HERE  # like a network, it takes the noise level from the problem it is fitted to

    def __init__(self, problem: Source, device: torch.device) -> None:
        assert problem.A is not None
        self.A = A = in_double(problem.A).to(device)
        examples = in_double(problem.examples(4000, device)).flatten(0, 1)
        validation = next(problem.batches(seeds.VALIDATION, 500, 500, device))
        noise = torch.eye(len(A), dtype=A.dtype, device=device) * problem.facts.noise_var
        best = torch.inf
        for mean in (0 * examples[0], examples.mean(0)):
            for cross in _cross_covariances(examples - mean, A, problem):
                gain = cross @ torch.linalg.pinv(A @ cross + noise, rtol=1e-12, hermitian=True)
                error = abs2(self._apply(validation, mean, gain) - validation.signal).sum().item()
                if error < best:
                    best, self.mean, self.gain = error, mean, gain

    def _apply(self, batch: Batch, mean: Tensor, gain: Tensor) -> Tensor:
        return (mean + (in_double(batch.measurement.y) - self.A @ mean) @ gain.mT).to(batch.signal.dtype)

    def estimates(self, batch: Batch) -> Iterator[Estimate]:
        yield Estimate(self._apply(batch, self.mean, self.gain), None)


def _cross_covariances(examples: Tensor, A: Tensor, problem: Source) -> Iterator[Tensor]:
    """R A^H for each candidate R, which is never formed."""
    sample = examples.mT @ (examples @ A.mT).conj() / len(examples)
    diagonal = abs2(examples).mean(0)[:, None] * A.mH
    for share in (0.001, 0.03, 0.1, 0.3, 1.0):
        yield (1 - share) * sample + share * diagonal

    shape = problem.facts.shape
    bases = [problem.dictionary.to(A.device)] if problem.dictionary else []
    if len(shape) > 1:
        fibres = (examples.reshape(-1, *shape).movedim(axis + 1, 0).flatten(1) for axis in range(len(shape)))
        bases.append(Kronecker(tuple(torch.linalg.eigh(fibre @ fibre.mH).eigenvectors for fibre in fibres)))
    for basis in bases:
        profile = abs2(basis.H(examples)).mean(0)
        profile = profile * abs2(examples).mean(0).sum() / profile.sum().clamp_min(1e-300)
        yield basis(profile * basis.H(A.conj())).mT
