"""Sources of signals. Each gives (count, snapshots, N) on the generator's device."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unfold.errors import require, require_choice
from unfold.inputs import as_tensor, require_finite
from unfold.priors import Prior, bernoulli_gaussian, ternary
from unfold.problems.given import Own
from unfold.problems.seeds import TEST, TRAIN, VALIDATION, gaussian
from unfold.settings.config import OWN_PRIOR, OWN_SIGNALS, ProblemConfig

Drawn = tuple[Tensor, Tensor | None]  # the signals and, where one may come more than once, which each is


class Signals:
    """Sources with a `prior` draw the sparse coefficients; the others draw the signal itself."""

    prior: Prior | None = None
    count: int | None = None  # of the non-zeros, if it is the same in every signal
    capturable = True  # in a CUDA graph
    fingerprint = ""  # of outside data, to notice a change
    test_examples = 0
    trained_on = ""  # a digest of each example that training sees

    def draw(self, shape: tuple[int, int, int], dtype: torch.dtype, generator: torch.Generator, stream: str) -> Drawn:
        raise NotImplementedError


class FromPrior(Signals):
    prior: Prior

    def __init__(self, prior: Prior, count: int | None) -> None:
        self.prior, self.count = prior, count

    def draw(self, shape: tuple[int, int, int], dtype: torch.dtype, generator: torch.Generator, stream: str) -> Drawn:
        return self.prior.sample(shape, dtype, generator, self.count), None


class Sources(Signals):
    """`count` Gaussian sources on a grid of angles from -90 degrees, within 60 of broadside and at least 4 apart."""

    count: int

    def __init__(self, prior: Prior, count: int, N: int) -> None:
        self.prior, self.count, self.gap, self.first = prior, count, math.ceil(4 * N / 180), math.ceil(30 * N / 180)
        self.room = 150 * N // 180 - self.first + 1 - (count - 1) * (self.gap - 1)
        require(self.room >= count, f"{count} sources do not fit 4 degrees apart: lower problem.activity")

    def draw(self, shape: tuple[int, int, int], dtype: torch.dtype, generator: torch.Generator, stream: str) -> Drawn:
        lots = torch.rand(shape[0], 1, self.room, generator=generator, device=generator.device)
        spacing = (self.gap - 1) * torch.arange(self.count, device=lots.device)
        places = self.first + lots.topk(self.count).indices.sort().values + spacing
        return gaussian(shape, dtype, generator) * lots.new_zeros(shape[0], 1, shape[2]).scatter_(-1, places, 1.0), None


class Multipath(Signals):
    """Channels of 3 to 12 paths between uniform linear arrays, off any grid, path i weaker by exp(-0.2 i).

    Snapshots share the directions and have gains of their own.
    """

    def __init__(self, antennas: tuple[int, ...]) -> None:
        self.antennas = antennas

    def draw(self, shape: tuple[int, int, int], dtype: torch.dtype, generator: torch.Generator, stream: str) -> Drawn:
        count, device = shape[0], generator.device
        path = torch.arange(12, device=device)
        present = path < torch.randint(3, 13, (count, 1, 1), generator=generator, device=device)
        gains = gaussian((count, shape[1], 12), dtype, generator) * torch.exp(-0.2 * path) * present
        responses = gains.new_ones(count, 12, 1)
        for length in self.antennas:
            frequency = 2 * math.pi * torch.rand(count, 12, 1, generator=generator, device=device)
            phases = torch.exp(1j * frequency * torch.arange(length, device=device))
            responses = (responses.unsqueeze(-1) * phases.unsqueeze(-2)).flatten(2)
        return gains @ responses, None


class Examples(Signals):
    """The user's examples (count, snapshots, N). The last ones are held out: first for validation, then for testing."""

    def __init__(self, examples: Tensor, validation: int | None, test: int | None) -> None:
        total = len(examples)
        test = test or max(1, total // 5)
        validation = validation or max(1, (total - test) // 8)
        held_out = f"{validation} for validation and {test} for testing"
        require(total > validation + test, f"{total} examples leave none for training beside {held_out}")
        parts = examples.split([total - validation - test, validation, test])
        self.splits = dict(zip((TRAIN, VALIDATION, TEST), parts))
        for stream, part in self.splits.items():
            require(part.any(), f"the {len(part)} {stream} examples are all zeros")
        self.test_examples = test
        self.fingerprint = hashlib.sha256(examples.contiguous().numpy().data).hexdigest()
        self.trained_on = " ".join(_digests(examples[:-test]))
        self._on_device: dict[tuple, Tensor] = {}

    def leaked(self, trained_on: str) -> int:
        """How many test examples a network has seen. Zero, if they repeat no more than its own did among themselves."""
        seen, tested = Counter(trained_on.split()), _digests(self.splits[TEST])
        by_chance = len(tested) * sum(count for count in seen.values() if count > 1) / max(seen.total(), 1)
        leaked = sum(digest in seen for digest in tested)
        return leaked if leaked > by_chance + 4 * math.sqrt(by_chance) else 0

    def draw(self, shape: tuple[int, int, int], dtype: torch.dtype, generator: torch.Generator, stream: str) -> Drawn:
        key = (stream if stream in self.splits else TRAIN, generator.device, dtype)
        if key not in self._on_device:
            self._on_device[key] = self.splits[key[0]].to(generator.device, dtype)
        examples = self._on_device[key]
        count = shape[0] if stream == TRAIN else 1
        numbers = torch.randint(len(examples), (count,), generator=generator, device=generator.device)
        if stream != TRAIN:  # each equally often
            numbers = (numbers + torch.arange(shape[0], device=numbers.device)) % len(examples)
        return examples[numbers], numbers


def _digests(examples: Tensor) -> list[str]:
    """One for each example that is not all zeros, from the first three digits or so, which survive being saved."""
    values = torch.view_as_real(examples.resolve_conj()) if examples.is_complex() else examples
    rounded = ((values.flatten(1).float() + 0.0).contiguous().view(torch.int32) >> 12).numpy()  # -0.0 + 0.0 is 0.0
    return [hashlib.blake2b(row.data, digest_size=7).hexdigest() for row in rounded if row.any()]


class FromPython(Signals):
    """The user's function `(count, generator) -> signals`, or their iterator over batches of any size."""

    capturable = False

    def __init__(self, source: Callable[[int, torch.Generator], Any] | Iterator[Any]) -> None:
        self.source, self.left_over = source, torch.zeros(0)

    def _batch(self, count: int, generator: torch.Generator) -> Tensor:
        batch = self.source(count, generator) if callable(self.source) else next(self.source, None)
        require(batch is not None, "the signal generator ran out of batches: it must yield them endlessly")
        signals = as_tensor(batch, "a generated batch")
        require(signals.dim() > 1 and len(signals), f"a batch must be (count, N), not {tuple(signals.shape)}")
        require_finite(signals, "a generated batch")
        return signals

    def draw(self, shape: tuple[int, int, int], dtype: torch.dtype, generator: torch.Generator, stream: str) -> Drawn:
        signals = self.left_over.to(generator.device, dtype).reshape(-1, *shape[1:])
        while len(signals) < shape[0]:
            batch = self._batch(shape[0] - len(signals), generator)
            require(dtype.is_complex or not batch.is_complex(), "the generated signals are complex: set complex=True")
            size = batch[0].numel()
            require(size == shape[1] * shape[2], f"a generated signal has {size} entries, but N is {shape[2]}")
            signals = torch.cat([signals, batch.to(generator.device, dtype).reshape(-1, *shape[1:])])
        self.left_over = signals[: 0 if callable(self.source) else len(signals)][shape[0] :]
        return signals[: shape[0]], None


def signals_for(config: ProblemConfig, own: Own, N: int) -> Signals:
    if isinstance(own.signals, Tensor):
        return Examples(own.signals, config.validation_examples, config.test_examples)
    if own.signals is not None:
        return FromPython(own.signals)
    if own.prior is None:
        lost = config.signal in (OWN_PRIOR, OWN_SIGNALS)
        require(not lost, "these signals were given in Python: pass that problem, or name a problem.signal_file")
        require_choice("problem.signal", config.signal, ("bernoulli_gaussian", "ternary", "sources", "multipath"))
    if config.signal == "multipath":
        return Multipath(own.shape)
    prior = own.prior or (ternary if config.signal == "ternary" else bernoulli_gaussian)(config.activity)
    if not config.exact_count and config.signal != "sources":
        return FromPrior(prior, None)
    count = max(1, round(config.activity * N))
    prior = replace(prior, activity=count / N)
    return Sources(prior, count, N) if config.signal == "sources" else FromPrior(prior, count)
