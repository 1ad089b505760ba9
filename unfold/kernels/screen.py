"""The tests and gates of `recover` on a kernel's answers. It leaves any that is out of the ordinary to torch."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unfold.formulas import trust
from unfold.kernels import tiles
from unfold.kernels.floats import ZERO, on_floats
from unfold.kernels.numba_tools import REORDERED, attempt, kernel, stage
from unfold.kernels.threads import share
from unfold.kernels.tiles import ITERATIONS, NOISE_VAR, RESIDUAL, SETTLED, UNIT, WHOLE, Answers

SAFE_SIZE = 1e12  # of an entry of x, and the inverse of the smallest: its square must be well within single precision


class Sizes(NamedTuple):
    M: float  # measurements
    N: float
    rank: float
    easy_count: float  # or -1 if no stage follows, and no verdict


class Screened(NamedTuple):
    """One value for each vector, in the user's units."""

    final: np.ndarray  # it has settled, and passes the tests of every solver
    in_doubt: np.ndarray
    dominated: np.ndarray  # the gate of peeling
    status: np.ndarray  # 1 if the verdict is "uncertain"
    iterations: np.ndarray
    noise_var: np.ndarray
    error: np.ndarray


def fields(answers: Answers, column_scale: np.ndarray, given: np.ndarray, sizes: tuple) -> dict[str, Any] | None:
    """The answers' arrays and those of `Screened`, by name. `sizes` are those of `Sizes`."""
    (batch, _, N), real = answers.x_var.shape, answers.x_var.dtype
    out = Screened(*[np.empty(batch, kind) for kind in (bool, bool, bool, np.int64, np.int64, real, real)])
    work = partial(screen, answers._replace(x=answers.x.view(real)), column_scale, given, Sizes(*sizes), out)
    if not attempt(lambda: share(work, batch, 16 * N), answers.x.size):
        return None
    found = out._asdict() | answers._asdict() | {"answers": answers}
    missing = [] if answers.nonzero.size else ["nonzero"]
    if not answers.x_var.size:  # a method without variances does not estimate the noise either
        missing += ["x_var", "error"] if len(given) else ["x_var", "error", "noise_var"]
    return found | dict.fromkeys(missing)


@kernel(foreign=(on_floats(trust), tiles), fastmath=REORDERED)
def screen(
    answers: Answers,
    column_scale: np.ndarray,
    given: np.ndarray,
    sizes: Sizes,
    out: Screened,
    first: int,
    last: int,
) -> None:
    """`given` holds no noise variance, one, or one for each vector."""
    (_, L, width), N, figures = answers.x.shape, answers.x_var.shape[2], answers.figures
    x_energy = np.empty(N, answers.x.dtype)
    for v in range(first, last):
        unit, residual, whole = figures[UNIT, v], figures[RESIDUAL, v], figures[WHOLE, v]
        total, error = _energies(answers.x[v], x_energy), ZERO
        for n in range(N if answers.x_var.shape[1] else 0):
            error += answers.x_var[v, 0, n]
        out.iterations[v], out.error[v] = figures[ITERATIONS, v], error / total
        out.noise_var[v] = figures[NOISE_VAR, v] * unit * unit
        final = figures[SETTLED, v] > 0 and whole > 0 and trust.explains(residual, whole)
        final = final and SAFE_SIZE**-2 < total < SAFE_SIZE**2
        if final and len(given):
            noise_var = given[min(v, len(given) - 1)] / unit / unit
            final = not trust.contradicts_noise(residual, whole, noise_var, sizes.M, L * width / N)
        out.final[v], out.in_doubt[v], out.dominated[v], out.status[v] = final, False, False, 0
        if final and sizes.easy_count >= 0:
            _judge(answers, v, x_energy, total, column_scale, sizes, len(given) > 0, out)


@stage
def _energies(x: np.ndarray, x_energy: np.ndarray) -> Any:
    """Of each entry, averaged over the snapshots. Returns their sum."""
    each, total = x.dtype.type(1 / len(x)), ZERO
    for snapshot in range(len(x)):
        row = x[snapshot]
        if len(row) == len(x_energy):
            for n in range(len(x_energy)):
                x_energy[n] = each * row[n] * row[n] + (x_energy[n] if snapshot else ZERO)
        else:
            for n in range(len(x_energy)):
                own = row[2 * n] * row[2 * n] + row[2 * n + 1] * row[2 * n + 1]
                x_energy[n] = each * own + (x_energy[n] if snapshot else ZERO)
    for n in range(len(x_energy)):
        total += x_energy[n]
    return total


@stage
def _judge(
    answers: Answers,
    v: int,
    x_energy: np.ndarray,
    total: Any,
    column_scale: np.ndarray,
    sizes: Sizes,
    noise_known: bool,
    out: Screened,
) -> None:
    x_var, chance, figures, real = answers.x_var[v, 0], answers.nonzero[v, 0], answers.figures, x_energy.dtype.type
    unit, noise_var, each = real(figures[UNIT, v]), real(figures[NOISE_VAR, v]), real(1 / total)
    count = doubt = spread = oracle = strong = own_total = ZERO
    for n in range(len(x_energy)):
        scale = (unit * column_scale[n]) * (unit * column_scale[n])  # from the layers' units to the user's
        own_doubt = trust.doubt_of(x_energy[n], x_var[n], chance[n]) * each
        count, doubt = count + chance[n], doubt + own_doubt
        spread += own_doubt * trust.stake(x_energy[n] * each, chance[n])
        oracle += trust.oracle_error(noise_var * scale, x_var[n], chance[n]) * each
        strong += x_energy[n] / scale if trust.is_strong(x_energy[n], x_var[n]) else ZERO
        own_total += x_energy[n] / scale
    M, N, rank, easy_count = sizes
    hiding = trust.may_hide_some(strong / own_total, figures[RESIDUAL, v], N)
    out.dominated[v] = hiding and trust.has_room(count, easy_count, noise_var, M, N)
    out.in_doubt[v] = doubt > trust.DOUBT
    uncertain = out.error[v] > trust.MOST_ERROR or trust.risky(doubt, np.sqrt(spread), oracle)
    out.status[v] = uncertain or (not noise_known and trust.noise_may_be_signal(doubt, count, M, N, rank))
