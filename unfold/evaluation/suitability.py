"""A network's own problem, and which others it may be tested on."""

from dataclasses import asdict
from typing import Any

import torch

from unfold.errors import require
from unfold.network.locations import require_found
from unfold.network.network import Network
from unfold.operators.dictionaries import same_dictionary
from unfold.problems.problem import Matrices, Problem
from unfold.problems.signals import Examples
from unfold.problems.source import Source
from unfold.settings.config import FILE_KEYS, OWN_PRIOR, EvaluateConfig, ProblemConfig
from unfold.settings.resolving import Settings


def problem_asked_for(config: EvaluateConfig, said: Settings, network: Network | None) -> Source:
    """A network brings its problem. Single settings change that, and a preset or an experiment replaces it."""
    if network is None:
        return Problem(config.problem, config.seed)
    changes = said.get("problem", {})
    replaced = "name" in changes or said.get("experiment")
    return problem_of(network, config.seed, **(asdict(config.problem) if replaced else changes))


def problem_of(network: Network, seed: int, **changes: Any) -> Source:
    """The problem that a network was trained on, with its stored matrices unless `changes` ask for others."""
    old = ProblemConfig(**network.config["problem"])
    new = old.changed(**changes)
    own: dict[str, Any] = {"earlier": Matrices(old, network.true_A, network.A)}
    if new.signal == OWN_PRIOR:
        require(new.activity == old.activity, "the activity is part of your own prior")
        own["prior"] = network.facts.prior
    if network.dictionary and old.dictionary is new.dictionary is None and old.dictionary_file == new.dictionary_file:
        own["D"] = network.dictionary.factors[0]
    stored = {"matrix_file": own["earlier"].kept_under(new)[0], "dictionary_file": own.get("D")}
    require_found(new, [key for key in FILE_KEYS if stored.get(key) is None])
    problem = Problem(new, seed, **own)
    if old.signal_file is not None and old.signal_file == new.signal_file:
        unchanged = problem.facts.fingerprint == network.facts.fingerprint
        require(unchanged, f"{old.signal_file} has changed since training, so its test examples may not be new")
    return problem


def as_trained(problem: Problem, network: Network, keys: set[str]) -> Problem:
    """The problem with those settings as they were in the network's training."""
    noise, old = {"snr_db", "noise_var"}, network.config["problem"]
    keys = keys | noise if keys & noise else keys
    changes = {key: old[key] for key in keys if old[key] != getattr(problem.config, key)}
    return problem.changed(**changes) if changes else problem


def obstacle(network: Network, problem: Source) -> str | None:
    """Why the network's weights cannot serve this problem, if so."""
    old, new = network.facts, problem.facts
    if new.is_complex and not old.is_complex:
        return "the network was trained on real data, but this problem is complex"
    if network.bound_to_matrix:
        assert network.true_A is not None
        if problem.true_A is None or not torch.equal(problem.true_A, network.true_A) or old.N != new.N:
            return "the network's A_t and B_t belong to its own matrix, which these problem settings change"
        if not same_dictionary(network.dictionary, problem.dictionary):
            return "the network's A_t and B_t belong to its own dictionary"
    if network.bound_to_grid and old.grid != new.grid:
        return f"the network's M-step is for a {old.grid} grid, not {new.grid}"
    return None


def require_testable(network: Network, problem: Source) -> None:
    """The network fits the problem, and has seen none of its test examples."""
    reason = obstacle(network, problem)
    require(reason is None, str(reason))
    old, new = network.facts, problem.facts
    if old.fingerprint == new.fingerprint:
        message = f"only the last {old.test_examples} examples were held out for testing, not {new.test_examples}"
        require(new.test_examples <= old.test_examples, message)
    elif isinstance(problem, Problem) and isinstance(problem.signals, Examples):
        leaked = problem.signals.leaked(old.trained_on)
        message = f"the network was trained or validated on {leaked} of the {new.test_examples} test examples"
        require(not leaked, f"{message}: keep the order of its own signals, or give new ones")
