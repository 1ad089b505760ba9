import numpy as np
import pytest
import torch
from reference import vampire

import unfold

PRIORS = [
    unfold.ternary(0.05),
    unfold.bernoulli_gaussian(0.1, 2.0),
    unfold.discrete([0, 1, 3], [0.7, 0.2, 0.1]),
    unfold.discrete([-1, 1], [0.5, 0.5]),
    unfold.gaussian_mixture([0.8, 0.1, 0.1], [0, -1, 2], [0, 0.5, 0.1]),
]
QPSK = unfold.discrete([0, 1, 1j, -1, -1j], [0.8, 0.05, 0.05, 0.05, 0.05])


@pytest.mark.parametrize("prior", PRIORS)
def test_the_posterior_variance_is_the_slope_of_the_mean(prior):
    r = torch.linspace(-3, 4, 50, dtype=torch.float64).view(1, 1, -1).requires_grad_()
    mean, var, _ = prior.denoise(r, torch.full_like(r, 0.2))
    torch.testing.assert_close(0.2 * torch.autograd.grad(mean.sum(), r)[0], var, atol=1e-10, rtol=1e-8)


@pytest.mark.parametrize(
    ("prior", "dtype"),
    [*((prior, torch.float64) for prior in PRIORS), *((p, torch.complex128) for p in (PRIORS[1], QPSK))],
)
def test_sampling_denoising_and_the_mmse_agree(prior, dtype):
    generator, r_var = torch.Generator().manual_seed(0), torch.tensor([0.3], dtype=torch.float64)
    x = prior.sample((400, 1, 1000), dtype, generator)
    posterior = prior.denoise(x + r_var.sqrt() * torch.randn(x.shape, dtype=dtype, generator=generator), r_var)
    mmse = prior.mmse(r_var, dtype.is_complex).item()
    assert x.var().item() == pytest.approx(prior.var, rel=0.03)
    assert (posterior.mean - x).abs().square().mean().item() == pytest.approx(mmse, rel=0.03)
    assert posterior.var.mean().item() == pytest.approx(mmse, rel=0.03)


def test_the_ternary_mmse_matches_the_reference():
    r_var = np.logspace(-2, 3, 20)
    np.testing.assert_allclose(PRIORS[0].mmse(torch.tensor(r_var)), vampire.mmse(r_var, 0.05), rtol=1e-5)


def test_snapshots_share_a_support_of_the_exact_size():
    x = PRIORS[0].sample((20, 3, 50), torch.float32, torch.Generator().manual_seed(0), count=4)
    assert ((x != 0).all(1).sum(-1) == 4).all() and ((x != 0).any(1).sum(-1) == 4).all()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: unfold.ternary(5), "activity"),
        (lambda: unfold.discrete([0, 1], [0.5, 0.6]), "add up to 1"),
        (lambda: unfold.discrete([0], [1]), "non-zero"),
        (lambda: unfold.gaussian_mixture([1], [0], [-1]), "0 or more"),
    ],
)
def test_impossible_priors_are_refused(make, cause):
    with pytest.raises(unfold.InputError, match=cause):
        make()
