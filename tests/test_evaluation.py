import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import QUICK, small_problem

import unfold
from unfold.evaluation import run
from unfold.evaluation.metrics import RatioTally


def test_intervals_cover_the_truth_nineteen_times_in_twenty():
    generator, tally = torch.Generator().manual_seed(0), RatioTally()
    for _ in range(2):
        b = torch.rand(2000, 200, generator=generator, dtype=torch.float64)
        tally.add(0.2 * b * torch.rand(b.shape, generator=generator), b)
    assert np.mean([low < -10 < high for _, low, high in tally.intervals("db")]) == pytest.approx(0.95, abs=0.015)


def test_the_bounds_and_vamp_have_their_known_values(device):
    report = unfold.evaluate(methods=["vamp"], trials=1000, iterations=10, device=device, quiet=True)
    assert report.value("oracle") == pytest.approx(-27.0, abs=0.3)
    assert report.value("state_evolution", iteration=10) == pytest.approx(-25.0, abs=0.15)
    assert report.value("vamp", iteration=10) == pytest.approx(-24.9, abs=0.4)
    assert {"results.csv", "summary.csv", "figure.pdf", "figure.png"} <= {path.name for path in report.folder.iterdir()}
    assert report.summary[0]["multiplications_to_target"] == 4 * 2 * 150 * 250


def test_diverged_vectors_are_counted():
    report = unfold.evaluate(
        problem=unfold.Problem(kappa=100), methods=["amp_sbl"], trials=20, iterations=12, quiet=True
    )
    assert report.summary[0]["diverged"] == 20 and report.value("amp_sbl", iteration=12) > 20


def test_symbol_errors_follow_the_papers_curves_and_stop_the_run(device):
    problem = unfold.Problem("ternary", redraw=True)
    report = unfold.evaluate(
        None, problem, ["vampire", "seq_vampire"], trials=10**6, errors=500, iterations=2, device=device, quiet=True
    )
    assert report.results[0]["trials"] < 10**5
    assert report.value("vampire", "ser", 1) == pytest.approx(28.6e-3, abs=1.5e-3)
    assert report.value("seq_vampire", "ser", 1) == pytest.approx(11.9e-3, abs=1.5e-3)
    first = next(
        row for row in report.paired if (row["metric"], row["iteration"], row["reference_iteration"]) == ("ser", 1, 1)
    )
    assert first["low"] < first["value"] == pytest.approx(-16.7e-3, abs=1.5e-3)


def test_a_sweep_adds_its_column_and_trains_what_it_needs():
    methods = ["uamp_sbl", {"model": "vamp_sbl", "layers": 3, **{k: v for k, v in QUICK.items() if k != "quiet"}}]
    report = unfold.evaluate(None, small_problem(), methods, trials=50, sweep={"snr_db": [10, 40]}, quiet=True)
    assert report.value("oracle", snr_db=10) - report.value("oracle", snr_db=40) == pytest.approx(29, abs=2)
    assert (report.folder / "results.csv").read_text().splitlines()[0].endswith("trials,snr_db")
    assert len(list(report.folder.glob("networks/*/vamp_sbl/model.ckpt"))) == 2


def test_a_report_on_own_signals_admits_a_loss_to_lmmse(capsys):
    rng = np.random.default_rng(0)
    problem = small_problem(signals=rng.normal(size=(300, 2)) @ rng.normal(size=(2, 20)))
    network = unfold.train("vamp_sbl", problem, layers=3, **QUICK)
    report = unfold.evaluate(network, problem, trials=100)
    assert report.value("fitted_lmmse") < -20 and "loses to fitted_lmmse" in capsys.readouterr().out
    with pytest.raises(unfold.InputError, match="given in Python"):
        unfold.evaluate(network)


def test_detection_and_angles_have_their_own_measures():
    activity = unfold.evaluate(None, "activity", ["mackay_sbl"], trials=60, iterations=8, quiet=True)
    assert activity.value("mackay_sbl", "miss", 8) < 0.03 < activity.value("mackay_sbl", "miss", 1)
    doa = unfold.evaluate(None, "doa", ["mackay_sbl"], trials=60, quiet=True)
    assert doa.value("mackay_sbl", "exact_support") > 0.9 and doa.value("oracle", "exact_support") == 1
    assert (activity.folder / "detection.pdf").exists() and (doa.folder / "spectrum.pdf").exists()


def test_learned_matrices_are_not_evaluated_on_another_matrix():
    network = unfold.train(problem=small_problem(), layers=1, **QUICK)
    with pytest.raises(unfold.InputError, match="own matrix"):
        unfold.evaluate(network, small_problem(seed=1))
    network = unfold.train(problem=small_problem(D=np.eye(20)), layers=1, **QUICK)
    with pytest.raises(unfold.InputError, match="own dictionary"):
        unfold.evaluate(network, small_problem(dictionary="dct"))


def test_a_named_problem_keeps_the_networks_matrix():
    network = unfold.train(problem="ternary", seed=3, layers=1, **QUICK)
    assert unfold.evaluate(network, "ternary", "vamp", trials=9, quiet=True).value("checkpoint", "ser") < 0.1


def test_examples_that_were_trained_on_are_never_tested_on():
    examples = np.random.default_rng(0).normal(size=(40, 20))
    np.save("X.npy", examples)
    network = unfold.train("vamp_sbl", small_problem(signal_file="X.npy"), layers=1, **QUICK)
    with pytest.raises(unfold.InputError, match="only the last 8"):
        unfold.evaluate(network, small_problem(signals=examples, test_examples=9))
    np.save("X.npy", examples[::-1])
    with pytest.raises(unfold.InputError, match="has changed since training"):
        unfold.evaluate(network)


def test_a_stopped_sweep_keeps_its_finished_points(monkeypatch):
    measure = run._measure
    monkeypatch.setattr(run, "_measure", lambda *given: measure(*given) if given[3]["snr_db"] == 10 else sys.exit(130))
    with pytest.raises(SystemExit):
        unfold.evaluate(None, small_problem(), "lmmse", trials=9, sweep={"snr_db": [10, 20]}, out="out", quiet=True)
    assert Path("out/results.csv").read_text().splitlines()[1].endswith(",9,10.0")
