"""oneDNN's products, against plain torch."""

import pytest
import torch
from support import small_problem
from test_contract import untrained

from unfold.algebra import product
from unfold.machine import onednn
from unfold.models import MODELS
from unfold.training.stages import errors


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_large_products_match_torchs_own(dtype):
    generator = torch.Generator().manual_seed(0)
    A, x = (torch.randn(shape, dtype=dtype, generator=generator) for shape in ((1, 130, 70), (300, 2, 130)))
    assert onednn.suits(A, x) == onednn.AVAILABLE
    torch.testing.assert_close(product(A.mH, x), x @ A[0].conj(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_large_products_have_the_derivatives_of_torchs_own(dtype):
    generator = torch.Generator().manual_seed(0)
    A, x = (torch.randn(shape, dtype=dtype, generator=generator) / 10 for shape in ((1, 70, 130), (300, 2, 130)))

    def derivatives(multiply):
        gradients = torch.func.grad(lambda A, x: multiply(A, x).abs().square().sum(), (0, 1))
        return torch.func.jvp(gradients, (A, x), (A.flip(1), x.flip(0)))

    torch.testing.assert_close(derivatives(product), derivatives(lambda A, x: x @ A.mT), atol=1e-4, rtol=0)
    assert onednn.suits(A.requires_grad_(), x) == onednn.AVAILABLE


@pytest.mark.skipif(not onednn.AVAILABLE, reason="this torch has no oneDNN")
def test_onednn_is_never_given_a_matrix_with_gaps(monkeypatch):
    given, original = [], torch.ops.unfold.product
    monkeypatch.setattr(torch.ops.unfold, "product", lambda A, x: given.append(A) or original(A, x))
    whole = torch.randn(1, 200, 200, generator=torch.Generator().manual_seed(0))
    for A in (whole[..., :64], whole.mT[:, :64], whole[:, ::2]):
        x = torch.ones(400, 1, A.shape[2])
        torch.testing.assert_close(product(A, x), x @ A[0].mT, atol=1e-4, rtol=0)
    assert len(given) == 3 and all(A.is_contiguous() or A.mT.is_contiguous() for A in given)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("is_complex", [False, True])
def test_every_model_has_the_same_gradients_through_large_products(model, is_complex, monkeypatch):
    problem = small_problem(complex=is_complex)
    network, batch = untrained(model, problem, 2), next(problem.batches("test", 256, 256))
    weights, gradients = [weight for weight in network.parameters() if weight.requires_grad], []
    for smallest in (2**62, 0):
        monkeypatch.setattr(onednn, "SMALLEST_PRODUCT", smallest)
        parts = torch.autograd.grad(errors(network, batch, 2).sum(), weights, materialize_grads=True)
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert (gradients[1] - gradients[0]).norm() < 0.01 * gradients[0].norm()
