"""Every setting with its default. The files in conf/ hold the variants, for the commands and for Python alike."""

import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath
from typing import Any, TypeVar

from unfold.errors import InputError, require, require_choice
from unfold.files.reading import moved
from unfold.settings.paths import CONF

Config = TypeVar("Config")
FILE_KEYS = ("matrix_file", "signal_file", "dictionary_file")
MATRIX_KEYS = ("m", "n", "matrix", "kappa", "power_profile", "redraw")  # what a generated matrix follows

# A stored config's `model.name`, `matrix` and `signal`, where those were given in Python.
CUSTOM, OWN_MATRIX, OWN_PRIOR, OWN_SIGNALS = "custom", "own", "own_prior", "own_signals"
WITHOUT_PRIOR = "multipath", OWN_SIGNALS  # signals that are not drawn from the prior in the problem's facts


def _require_at_least(config: object, prefix: str, **bounds: float) -> None:
    for name, bound in bounds.items():
        value = getattr(config, name)
        require(value is None or bound <= value < math.inf, f"{prefix}{name} must be {bound} or more, not {value}")


@dataclass
class ProblemConfig:
    name: str = "bernoulli_gaussian"
    m: int = 150
    n: int = 250
    complex: bool = False
    snapshots: int = 1
    snr_db: float | None = 20.0
    noise_var: float | None = None

    matrix: str = "gaussian"
    matrix_file: str | None = None
    kappa: float | None = None
    power_profile: float = 1.0
    redraw: bool = False
    mismatch: float = 0.0
    mismatch_redraw: bool = False

    signal: str = "bernoulli_gaussian"
    activity: float = 0.1
    exact_count: bool = False
    shape: list[int] | None = None
    signal_file: str | None = None
    signal_axis: int | None = None
    validation_examples: int | None = None
    test_examples: int | None = None

    dictionary: str | None = None
    dictionary_file: str | None = None
    oversampling: int = 1
    metrics: list[str] = field(default_factory=lambda: ["nmse_db"])

    def changed(self, **changes: Any) -> "ProblemConfig":
        """A checked copy. Setting one of `snr_db` and `noise_var` clears the other, and paths become absolute.

        A new `matrix_file` takes the place of whatever was set for the matrix before.
        """
        for name in changes:
            require_choice("problem setting", name, vars(self))
        if changes.get("matrix_file") is not None:
            changes = {key: getattr(problem_config(self.name), key) for key in MATRIX_KEYS} | changes
        for name, other in (("snr_db", "noise_var"), ("noise_var", "snr_db")):
            if changes.get(name) is not None:
                changes.setdefault(other, None)
        config = merged(ProblemConfig, asdict(self) | changes)
        for key in FILE_KEYS:
            if (spec := getattr(config, key)) is not None:
                setattr(config, key, moved(spec, Path.absolute))
        config.check()
        return config

    def check(self) -> None:
        _require_at_least(self, "problem.", m=1, n=1, snapshots=1, oversampling=1, kappa=1, noise_var=0, mismatch=0)
        _require_at_least(self, "problem.", validation_examples=1, test_examples=1)
        require(0 < self.activity <= 1, f"problem.activity must lie in (0, 1], not {self.activity}")
        require(0 < self.power_profile <= 1, f"problem.power_profile must lie in (0, 1], not {self.power_profile}")
        require((self.snr_db is None) != (self.noise_var is None), "set one of problem.snr_db and problem.noise_var")
        require(self.snr_db is None or self.snr_db > -100, f"problem.snr_db must be above -100, not {self.snr_db}")
        require(min(self.shape or [1]) > 0, f"problem.shape must be positive, not {self.shape}")
        require(self.mismatch or not self.mismatch_redraw, "problem.mismatch_redraw needs problem.mismatch above 0")
        require(not (self.dictionary and self.dictionary_file), "set problem.dictionary=null to use a dictionary_file")


@dataclass
class TrainingConfig:
    batch_size: int = 128
    steps: int = 100  # at most, for each layer: the paper's R
    patience: int = 200  # steps without a better validation score: the paper's S
    joint_steps: int = 400
    lr: float = 0.05
    matrix_lr: float = 1e-3  # relative to a typical entry
    joint_lr_scale: float = 0.4
    earlier_weight: float = 0.3  # of each earlier layer's loss, when several layers train together
    loss: str = "log_mse"
    validate_every: int = 50
    validation_size: int = 1000
    devices: int = 1
    cuda_graph: bool = True
    compile: bool | None = False

    def check(self) -> None:
        _require_at_least(self, "training.", batch_size=1, patience=1, validate_every=1, validation_size=1, devices=1)
        _require_at_least(self, "training.", steps=0, joint_steps=0, lr=0, matrix_lr=0, joint_lr_scale=0)
        _require_at_least(self, "training.", earlier_weight=0)
        require_choice("training.loss", self.loss, ("log_mse", "mse"))


@dataclass
class TrainConfig:
    command: str = "train"  # an experiment names the one that it is for
    problem: ProblemConfig = field(default_factory=ProblemConfig)
    model: dict[str, Any] = field(default_factory=dict)  # name, tied, and the options in conf/model/
    training: TrainingConfig = field(default_factory=TrainingConfig)
    layers: int = 10
    seed: int = 0
    device: str = "auto"
    out: str | None = None
    resume: str | None = None

    def check(self) -> None:
        _require_at_least(self, "", layers=1, seed=0)
        self.problem.check()
        self.training.check()


@dataclass
class SweepConfig:
    """Problem settings to vary in a report. Two of them make a grid."""

    snr_db: list[float] | None = None
    noise_var: list[float] | None = None
    kappa: list[float] | None = None
    activity: list[float] | None = None
    mismatch: list[float] | None = None
    m: list[int] | None = None
    snapshots: list[int] | None = None


@dataclass
class EvaluateConfig:
    command: str = "evaluate"
    problem: ProblemConfig = field(default_factory=ProblemConfig)
    checkpoint: str | None = None
    methods: list[Any] | None = None  # names, or mappings with a method or a model and its options
    bounds: list[str] | None = None
    iterations: int | None = None
    trials: int = 2000
    errors: int | None = None  # stop early once every method has made so many
    every: int = 1  # iterations between read-outs
    target_db: float | None = None
    plot: str = "sweep"  # or "iteration": one panel of curves for each point of the sweep
    sweep: SweepConfig = field(default_factory=SweepConfig)
    seed: int = 0
    device: str = "auto"
    out: str | None = None

    def check(self) -> None:
        _require_at_least(self, "", iterations=1, trials=2, errors=1, every=1, seed=0)
        require_choice("plot", self.plot, ("sweep", "iteration"))


def presets(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def preset(group: str, name: str) -> dict[str, Any]:
    """The file conf/<group>/<name>.yaml as it stands, for those that cannot wait for Hydra to be imported."""
    import yaml

    require_choice(group, name, presets(group))
    return yaml.safe_load((CONF / group / f"{name}.yaml").read_text(encoding="utf-8"))


def merged(schema: type[Config], *settings: Any) -> Config:
    """The schema's defaults under each mapping of `settings` in turn, with names and types checked."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        config: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), *map(_plain, settings)))
    except OmegaConfBaseException as error:
        raise InputError(_in_plain_words(str(error.full_key), error)) from None
    return config


def _in_plain_words(key: str, error: BaseException) -> str:
    """OmegaConf's complaint about a setting."""
    text = str(error).splitlines()[0]
    kinds = {"int": "a whole number", "flo": "a number", "boo": "true or false", "str": "text"}
    if match := re.search(r"Value '(.*?)' .*(?:converted to|not a valid) (int|flo|boo|str)", text, re.IGNORECASE):
        return f"{key} must be {kinds[match[2].lower()]}, not {match[1]!r}"
    return f"there is no setting {key!r}" if re.match(r"Key '.*' not in", text) else f"bad setting {key}: {text}"


def _plain(value: Any) -> Any:
    """With Python's numbers and lists in place of NumPy's, 1e4 as a whole number, and text that stays text."""
    if isinstance(value, str | PurePath):
        return uninterpolated(str(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return int(value) if isinstance(value, float) and value.is_integer() else value


def uninterpolated(text: str) -> str:
    """Escaped, so that OmegaConf leaves a `${...}` in it as it is."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def problem_config(name: str = "bernoulli_gaussian", **changes: Any) -> ProblemConfig:
    return merged(ProblemConfig, preset("problem", name)).changed(**changes)


def completed(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's stored settings, with the default of each one that was added since."""
    defaults = asdict(TrainConfig())
    if (name := stored["model"]["name"]) in presets("model"):
        defaults = overlaid(defaults, preset("model", name))
    if (name := stored.get("problem", {}).get("name")) in presets("problem"):
        defaults = overlaid(defaults, {"problem": preset("problem", name)})
    return overlaid(defaults, stored)


def overlaid(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: overlaid(below.get(key), value) for key, value in above.items()}
    return above


def differences(old: Any, new: Any, key: str = "") -> list[str]:
    """How two nested mappings differ, as "key was a, not b"."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = ((f"{key}.{name}".lstrip("."), old.get(name), new.get(name)) for name in {**old, **new})
        return [line for name, before, after in pairs for line in differences(before, after, name)]
    return [] if old == new else [f"{key} was {old}, not {new}"]
