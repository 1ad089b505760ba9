"""LMMSE fitted to the same examples as a network: the baseline that roughly sparse signals must be held against."""

from collections.abc import Iterator

import torch
from torch import Tensor

from unfold.algebra import abs2, in_double
from unfold.evaluation.contenders import HERE, Contender, Estimate, Knowledge
from unfold.operators.structured import Kronecker
from unfold.problems import seeds
from unfold.problems.source import Batch, Source

EXAMPLES = 4000


class FittedLmmse(Contender):
    """signal = mean + R A^H (A R A^H + noise_var I)^-1 (y - A mean), with the covariance R that validates best.

    The candidates are the sample covariance, shrunk towards its diagonal by several amounts, and a variance profile
    in the problem's dictionary or in the Kronecker basis of the examples' own axes; each with and without the mean.
    """

    label = "fitted_lmmse"
    knowledge = Knowledge(trained=HERE)  # like a network, it takes the noise level from the problem it is fitted to

    def __init__(self, problem: Source, device: torch.device) -> None:
        assert problem.A is not None
        self.A = A = in_double(problem.A).to(device)
        examples = in_double(problem.examples(EXAMPLES, device)).flatten(0, 1)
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
