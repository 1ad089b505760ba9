"""Python and the commands take the same way from settings to a run."""

import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest
import torch
import yaml
from support import QUICK, ROOT, small_problem

import unfold
from unfold.settings.config import TrainConfig
from unfold.settings.resolving import resolve


def test_python_takes_an_experiment_and_changes_it():
    config = unfold.train(experiment="doa", layers=1, hidden=2, **QUICK).config
    assert (config["problem"]["name"], config["training"]["loss"]) == ("doa", "mse")
    assert config["model"] == {"name": "exact_sbl", "tied": False, "hidden": 2, "start": "whitened"}

    report = unfold.evaluate(experiment="vampire_fig3", methods=["vamp"], trials=4, quiet=True)
    config = yaml.safe_load((report.folder / "config.yaml").read_text())
    assert config["problem"]["redraw"] and config["iterations"] == 10 and config["methods"] == ["vamp"]


@pytest.mark.parametrize(
    ("door", "settings", "cause"),
    [
        ("train", {"experiment": "sbl_fig3a"}, "belongs to evaluate.py"),
        ("evaluate", {"experiment": "doa"}, "belongs to train.py"),
        ("train", {"experiment": "../train"}, "unknown experiment"),
        ("train", {"model": "custom"}, "unknown model"),
        ("train", {"problem": "ternary,doa"}, "unknown problem"),
        ("train", {"layer": 3}, "no option 'layer'"),
        ("evaluate", {"methods": "vamp", "trails": 3}, "no setting 'trails'"),
        ("evaluate", {"model": "lamp"}, "no setting 'model'"),
        ("evaluate", {"problem": 3}, "problem must be"),
    ],
)
def test_bad_settings_are_named_in_python_too(door, settings, cause):
    with pytest.raises(unfold.InputError, match=cause):
        getattr(unfold, door)(**settings)
    assert not list(Path().iterdir())


def test_a_run_is_resumed_by_its_folder_alone():
    folder = "run ${x}"
    network = unfold.train("vamp_sbl", "ternary", layers=1, out=folder, **QUICK)
    torch.testing.assert_close(unfold.train(resume=folder, quiet=True).state_dict(), network.state_dict())


def test_a_users_own_hydra_app_is_left_as_it_is():
    Path("own").mkdir()
    Path("own/train.yaml").write_text("mine: 1")
    with hydra.initialize_config_dir(str(Path("own").absolute()), version_base="1.3"):
        assert unfold.train("alista", small_problem(), layers=1, **QUICK).config["model"]["trusted_max"] == 0.13
        assert resolve(TrainConfig, {"experiment": "activity"}).problem.snapshots == 8
        assert hydra.compose("train") == {"mine": 1}


def test_threads_get_their_own_settings():
    names = ["lamp", "lista", "lvamp", "vampire"] * 2
    with ThreadPoolExecutor(4) as pool:
        configs = list(
            pool.map(lambda name: resolve(TrainConfig, {"model": {"name": name}, "problem": {"name": "doa"}}), names)
        )
    assert [config.model["name"] for config in configs] == names and configs[0].model is not configs[4].model


def test_no_folder_of_the_wheel_shadows_a_module():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    for folder in project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].values():
        assert not (ROOT / folder).exists() and not (ROOT / f"{folder}.py").exists()
