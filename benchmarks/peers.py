"""Installable peers, each in its fastest setting, and told the noise level wherever it can use it.

Each entry makes a function from (A, y, noise variance, most non-zeros) to x, and says how many vectors it can bear.
"""

import importlib.util
import os
import warnings
from functools import partial

import numpy as np
import torch

# Every OpenBLAS that loads from here on gets this processor's widest kernels: the peers', and SciPy's for unfold.
# SPAMS's own does not know recent processors, and some machines pin an older kind.
if kind := {"AVX512": "SkylakeX", "AVX2": "Haswell"}.get(torch.backends.cpu.get_cpu_capability()):
    os.environ["OPENBLAS_CORETYPE"] = kind


def sklearn_ard(A, y, noise_var, most):
    from sklearn.linear_model import ARDRegression

    return np.array([ARDRegression(fit_intercept=False).fit(A.double(), v.double()).coef_ for v in y])


def celer_lasso(A, y, noise_var, most):
    from celer import Lasso

    A, penalty = np.asfortranarray(A), 1.2 * noise_var**0.5 / len(A)
    with warnings.catch_warnings(action="ignore"):
        return np.array([Lasso(penalty, fit_intercept=False).fit(A, v).coef_ for v in y.numpy()])


def sklearn_omp(A, y, noise_var, most):
    from sklearn.linear_model import orthogonal_mp_gram

    norms = A.norm(dim=0)
    D, energies = A / norms, y.square().sum(1).numpy()
    with warnings.catch_warnings(action="ignore"):
        x = orthogonal_mp_gram((D.T @ D).numpy(), (D.T @ y.T).numpy(), tol=len(A) * noise_var, norms_squared=energies)
    return x.reshape(A.shape[1], -1).T / norms.numpy()


def batched_omp(A, y, noise_var, most):
    """orthogonal-matching-pursuit-gpu's `omp_v0`, without the Python loop of its `run_omp`, in cache-sized batches."""
    from orthogonal_matching_pursuit_gpu import omp_v0

    norms = A.norm(dim=0)
    D, parts = A / norms, []
    gram = D.T @ D
    for chunk in y.split(max(1, (2**31 if y.is_cuda else 2**21) // (most * A.shape[1]))):
        sets, values, lengths = omp_v0(D, chunk, gram, most, tol=len(A) * noise_var)
        parts.append(chunk.new_zeros(len(chunk), A.shape[1]).scatter_add_(1, sets, values.squeeze(-1)))
    return torch.cat(parts) / norms


class Spams:
    """SPAMS's OMP at its best: unit columns in float32 and Fortran's order, and 0.9 of the noise as its tolerance.

    A call is only the library's own, which returns a sparse matrix. `x` also makes that dense.
    """

    def __init__(self, A, y, noise_var):
        import spams

        self.norms, (M, N) = A.norm(dim=0), A.shape
        arrays = (np.asfortranarray(each.numpy()) for each in (y.T, A / self.norms))
        self.call = partial(spams.omp, *arrays, L=min(M, N // 4), eps=0.9 * M * noise_var, numThreads=1)

    def __call__(self):
        return self.call()

    def x(self):
        return torch.from_numpy(self().T.toarray()) / self.norms


PEERS = {
    "scikit-learn ARD": (sklearn_ard, "sklearn", 20),
    "celer Lasso": (celer_lasso, "celer", 100),
    "scikit-learn OMP": (sklearn_omp, "sklearn", 1000),
    "batched OMP": (batched_omp, "orthogonal_matching_pursuit_gpu", 10**9),
}


def installed(device):
    on_device = {name: peer for name, peer in PEERS.items() if device == "cpu" or name == "batched OMP"}
    return {
        name: (solve, most) for name, (solve, module, most) in on_device.items() if importlib.util.find_spec(module)
    }


def deepinv_step(M, N, layers, batch, device):
    """One training step of deepinv's unfolded proximal gradient, or None if deepinv does not import."""
    try:
        import deepinv
    except (ImportError, RuntimeError):
        return None
    physics = deepinv.physics.CompressedSensing(m=M, img_size=(1, 1, N), device=device, rng=torch.Generator(device))
    step = 1 / torch.linalg.matrix_norm(physics._A, 2).item() ** 2
    settings = {"lambda_reg": [0.3] * layers, "stepsize": [step] * layers, "trainable_params": ["lambda", "stepsize"]}
    net = deepinv.optim.PGD(deepinv.optim.L2(), deepinv.optim.L1Prior(), max_iter=layers, unfold=True, **settings)
    optimizer = torch.optim.Adam(net.to(device).parameters(), 1e-2, fused=True)

    def train():
        x = torch.randn(batch, 1, 1, N, device=device) * (torch.rand(batch, 1, 1, N, device=device) < 0.1)
        y = physics.A(x) + 0.04 * torch.randn(batch, M, device=device)
        optimizer.zero_grad()
        (net(y, physics) - x).square().mean().backward()
        optimizer.step()

    return train
