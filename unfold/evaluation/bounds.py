"""What is possible: the support oracle and VAMP's state evolution."""

from collections.abc import Iterator

import torch

from unfold.algebra import energy, in_double, product
from unfold.evaluation.contenders import Contender, Estimate, Knowledge, estimate_from
from unfold.layers.parts import gaussian
from unfold.operators.base import Matrix
from unfold.operators.structured import sensing
from unfold.priors import Prior
from unfold.problems.source import Batch, Source


class Oracle(Contender):
    """LMMSE on the true support, with the true matrix and noise. No method beats it on Gaussian non-zeros."""

    label, is_bound, knowledge = "oracle", True, Knowledge(("prior", "noise", "support"))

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
