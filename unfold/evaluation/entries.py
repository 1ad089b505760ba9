"""The list of `methods` as its user writes it, and the contender that each entry stands for."""

import copy
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from unfold.errors import require, require_choice
from unfold.evaluation.contenders import CHECKPOINT, Contender, Layers, Recover, facts_told
from unfold.evaluation.yardsticks import FittedLmmse
from unfold.layers.base import Layer
from unfold.methods import METHODS, solver, told
from unfold.models import MODELS, baselines
from unfold.network.checkpoint import load
from unfold.network.network import Network
from unfold.problems.source import Source
from unfold.settings.config import EvaluateConfig
from unfold.settings.paths import PRETRAINED
from unfold.training import run as training


class Entry(NamedTuple):
    label: str
    kind: Any  # a name, or the user's own
    is_model: bool  # which is trained first
    options: dict[str, Any]

    def untrained(self, config: EvaluateConfig, problem: Source, device: torch.device) -> Contender:
        """`recover`, or one layer repeated: a classical solver's, the pretrained `vamp_sbl`'s or the user's."""
        if self.kind in Recover.SOLVERS:
            require(not self.options, f"{self.kind} takes no options here, but got {', '.join(self.options)}")
            return Recover(self.label, self.kind)
        options: dict[str, Any] = {"iterations": config.iterations, "every": config.every, "stride": 1} | self.options
        iterations, every, stride = map(options.pop, ("iterations", "every", "stride"))
        for name, value in {"iterations": iterations or 1, "every": every, "stride": stride}.items():
            require(isinstance(value, int) and value > 0, f"{name} must be 1 or more, not {value}")
        require(self.kind in METHODS or not options, f"{self.label} takes no option {', '.join(options)}")
        layer, depth = _layer_and_depth(self.kind, problem, options)
        layer.to(device)
        return Layers(self.label, lambda _: layer, iterations or depth, problem, every, stride)

    def trained(self, problem: Source, device: torch.device, folder: Path) -> Network:
        out = folder / self.label
        return training.train(self.kind, problem, device=str(device), out=out, quiet=True, **self.options).to(device)


def _layer_and_depth(method: str | Layer, problem: Source, options: dict[str, Any]) -> tuple[Layer, int]:
    if isinstance(method, Layer):
        return copy.deepcopy(method), 30
    if method == "pretrained":
        return load(PRETRAINED / "vamp_sbl.ckpt").layer(0), 20
    facts, depth = problem.facts, METHODS[method].depth
    options = told(method, facts.prior, problem.sparse) | options
    layer = solver(method, facts.is_complex, **{key: value for key, value in options.items() if value is not None})
    return layer, depth(layer, facts.M, facts.N) if callable(depth) else depth


def entries_of(methods: list[Any]) -> list[Entry]:
    entries = [_entry(method) for method in methods]
    labels = [entry.label for entry in entries] + [CHECKPOINT, "oracle", FittedLmmse.label]
    require(len(set(labels)) == len(labels), f"give each of methods a label of its own, not {', '.join(labels[:-3])}")
    return entries


def _entry(method: Any) -> Entry:
    options = dict(method) if isinstance(method, dict) else {"method": method}
    is_model = options.get("model") is not None
    require(is_model != ("method" in options), f"each of methods needs a method or a model, unlike {method}")
    kind = options.pop("model" if is_model else "method")
    if not is_model and not isinstance(kind, Layer):
        trainable = isinstance(kind, str) and kind in MODELS and kind not in METHODS
        require(not trainable, f"{kind} must be trained: list it as {{model: {kind}}}")
        require_choice("method", kind, [*METHODS, *Recover.SOLVERS, "pretrained"])
    label = options.pop("label", kind if isinstance(kind, str) else getattr(kind, "__name__", type(kind).__name__))
    # Labels become folder names, spreadsheet cells and legend entries, and must be plain text in all three.
    plain = isinstance(label, str) and re.fullmatch(r"[^\W_][\w ,.+()=-]*", label)
    require(plain, f"the label {label!r} must start with a letter or digit, and hold only those and ' _,.+()=-'")
    return Entry(label, kind, is_model, options)


def default_methods(network: Network, problem: Source) -> list[Any]:
    """The model's baselines. One that can tune its prior also runs untold, if the network is told less than it."""
    names = baselines(network.config["model"])
    told_less = problem.sparse and not {"prior", "noise"} <= set(facts_told(network.layer(0), problem))
    tuning = [name for name in names if told_less and METHODS[name].prior == "tuned"]
    return [*names, *({"method": name, "prior": None, "label": f"{name}_self_tuned"} for name in tuning)]
