"""Files of earlier releases, under code that has moved on."""

import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import yaml
from support import QUICK, small_problem

import unfold
from unfold.layers import vamp_sbl
from unfold.layers.parts import m_step
from unfold.network import checkpoint
from unfold.settings import config
from unfold.training.resuming import stored_config
from unfold.training.run import run

STORED = Path(__file__).parent / "checkpoints"
STOPPED = sorted(STORED.glob("*/stopped/*"))


def resumed(folder):
    settings = stored_config(folder)
    settings.resume = folder
    return run(settings, quiet=True)


def reordered(gains, **changes):
    """The class of gains as a later release might have it: backwards, and with other starts."""
    starts = dict(reversed((gains._field_defaults | changes).items()))
    return namedtuple(gains.__name__, starts, defaults=starts.values())


@pytest.fixture
def change_gains(monkeypatch):
    def change():
        monkeypatch.setattr(vamp_sbl, "VampSblGains", reordered(vamp_sbl.VampSblGains, damping=0.4, var=3.0))
        monkeypatch.setattr(m_step, "PowerLawGains", reordered(m_step.PowerLawGains, odds=2.0))

    return change


@pytest.mark.parametrize("folder", STOPPED, ids=lambda path: f"{path.parents[1].name}-{path.name}")
def test_a_released_stopped_run_ends_as_it_would_have(folder, change_gains):
    change_gains()
    shutil.copytree(folder, "run")
    torch.testing.assert_close(resumed("run").state_dict(), torch.load("run/final_weights.pt"), atol=1e-4, rtol=0)


def test_stored_gains_do_not_follow_the_code(change_gains):
    path = STORED / "version-1/vamp_sbl.ckpt"
    old = torch.load(path)
    network = unfold.train("vamp_sbl", small_problem(), layers=3, hidden=4, out="run", **QUICK)
    change_gains()
    torch.testing.assert_close(unfold.load(path)(old["y"]), old["x"], atol=1e-4, rtol=0)
    y = next(small_problem().batches("test", 5, 5)).measurement.y
    assert torch.equal(unfold.load("run")(y), network(y))


def test_settings_that_a_stopped_run_never_had_take_their_defaults():
    shutil.copytree(STORED / "version-1/stopped/lamp_sbl", "run")
    state = torch.load("run/state.ckpt")
    for group, key in (("problem", "oversampling"), ("training", "joint_lr_scale"), ("model", "neighbours")):
        del state["config"][group][key]
    torch.save(state, "run/state.ckpt")
    Path("run/config.yaml").write_text(yaml.safe_dump(state["config"]))

    changed = config.merged(config.TrainConfig, stored_config("run"), {"resume": "run", "model": {"neighbours": 1}})
    with pytest.raises(unfold.InputError, match="model.neighbours was 0, not 1"):
        run(changed)
    torch.testing.assert_close(resumed("run").state_dict(), torch.load("run/final_weights.pt"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.ckpt")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_an_upgraded_file_names_every_gain_and_can_be_saved_again(path):
    checkpoint.save(unfold.load(path), Path("new.ckpt"))
    assert torch.load("new.ckpt")["gains"] == checkpoint.read(path)["gains"]
    y = torch.load(path)["y"]
    assert torch.equal(unfold.load("new.ckpt")(y), unfold.load(path)(y))
