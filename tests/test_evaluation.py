import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import QUICK, small_problem

import unfold
from unfold.evaluation import figures, monte_carlo, run
from unfold.evaluation.contenders import Recover
from unfold.evaluation.metrics import Interval, RatioTally
from unfold.evaluation.suitability import problem_of

BRIEFLY = {key: value for key, value in QUICK.items() if key != "quiet"}


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(run, "draw_report", lambda *given: None)


def test_intervals_cover_the_truth_nineteen_times_in_twenty():
    generator, tally = torch.Generator().manual_seed(0), RatioTally()
    for _ in range(2):
        b = torch.rand(2000, 200, generator=generator, dtype=torch.float64)
        tally.add(0.2 * b * torch.rand(b.shape, generator=generator), b)
    assert np.mean([low < -10 < high for _, low, high in tally.intervals("db")]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize("activity", [0.1, 1.0], ids=["rare failures", "no failures"])
def test_intervals_on_a_hundred_examples_hold_the_truth(activity, no_figures):
    rng = np.random.default_rng(0)
    A, method = rng.normal(size=(12, 20)) / 12**0.5, {"method": "vamp", "iterations": 8, "every": 8}

    def signals(count, generator=None):
        return rng.normal(size=(count, 20)) * (rng.random((count, 20)) < activity)

    def nmse(source, trials):
        problem = unfold.Problem(A=A, signals=source, signal_axis=0, noise_var=1e-3)
        return unfold.evaluate(None, problem, [method], trials=trials, quiet=True).summary[0]

    truth, rows = nmse(signals, 20000)["value"], [nmse(signals(100), 100) for _ in range(40)]
    assert np.mean([row["low"] < truth < row["high"] for row in rows]) >= 0.85
    assert np.median([row["high"] - row["low"] for row in rows]) < (3 if activity == 1 else 15)


def test_more_noise_draws_do_not_narrow_an_interval_over_examples(no_figures, capsys):
    problem = small_problem(signals=np.random.default_rng(0).normal(size=(100, 20)), metrics=["nmse_db", "success"])
    few, many = (unfold.evaluate(None, problem, "lmmse", trials=trials) for trials in (100, 4000))
    for table in ("summary", "paired"):
        narrow, wide = (getattr(report, table)[0] for report in (many, few))
        assert narrow["high"] - narrow["low"] > 0.7 * (wide["high"] - wide["low"])
    assert many.summary[1]["high"] == 3 / 20 and "interval over 20 held-out examples" in capsys.readouterr().out
    one = unfold.evaluate(None, problem.changed(test_examples=1), "lmmse", trials=9).summary[0]
    assert (one["low"], one["high"]) == (-np.inf, np.inf)


@pytest.mark.parametrize("settings", [{"name": "mixture"}, {"mismatch": 0.3, "mismatch_redraw": True}])
def test_vectors_that_share_a_drawn_matrix_count_as_one(settings, no_figures, capsys):
    unfold.evaluate(None, unfold.Problem(settings.pop("name", "ternary"), m=12, n=20, **settings), "lmmse", trials=60)
    assert "interval over 30 matrices" in capsys.readouterr().out


def test_a_band_from_zero_reaches_the_bottom_of_a_logarithmic_plot():
    record = monte_carlo.Record(Recover("recover", "recover"), small_problem())
    figure, (axes,) = figures.new_panels(1)
    figures._band(axes, [1, 2, 3], [Interval(0.1, 0.05, 0.2), Interval(1e-3, 0, 1e-2), Interval(0, 0, 1e-3)], 0, record)
    figures.finish_axes(axes, "iteration", "symbol error ratio", "ser")
    figure.draw_without_rendering()
    corners = axes.transData.transform(axes.collections[0].get_paths()[0].vertices)
    assert np.isfinite(corners).all() and corners[:, 1].min() < axes.bbox.y0
    assert axes.get_ylim()[0] > 1e-4 and np.isnan(axes.lines[0].get_ydata()[-1])


def test_batches_shrink_to_the_free_memory(monkeypatch):
    problem, sizes = unfold.Problem(redraw=True), []
    for free in (80 * 2**30, 2**30):
        monkeypatch.setattr(monte_carlo, "available_memory", lambda device, free=free: free)
        monkeypatch.setattr(monte_carlo, "require_memory", lambda *given: None)
        sizes.append(monte_carlo.batch_size(problem, 30, 10**6, torch.device("cuda")))
    assert sizes[0] > 10000 and 2**26 < sizes[1] * 4 * 2 * 150 * 250 < 2**29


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
    methods = ["uamp_sbl", {"model": "vamp_sbl", "layers": 3, **BRIEFLY}]
    report = unfold.evaluate(None, small_problem(), methods, trials=50, sweep={"snr_db": [10, 40]}, quiet=True)
    assert report.value("oracle", snr_db=10) - report.value("oracle", snr_db=40) == pytest.approx(29, abs=2)
    assert (report.folder / "results.csv").read_text().splitlines()[0].endswith("trials,snr_db")
    assert len(list(report.folder.glob("networks/*/vamp_sbl/model.ckpt"))) == 2


def test_a_sweep_trains_rivals_where_the_checkpoint_was_trained(no_figures, capsys):
    network = unfold.train("vamp_sbl", small_problem(), layers=3, **QUICK)
    twin = {"model": "vamp_sbl", "layers": 3, **BRIEFLY}
    report = unfold.evaluate(network, small_problem(snr_db=5), [twin], trials=50, sweep={"snr_db": [0, 40]})
    for snr_db in (0, 40):
        assert report.value("vamp_sbl", snr_db=snr_db) == report.value("checkpoint", snr_db=snr_db)
    printed = capsys.readouterr().out
    assert "Trained at snr_db=20.0: checkpoint, vamp_sbl." in printed and "loses" not in printed


def test_a_rival_that_must_be_trained_again_is_not_said_to_win(no_figures, capsys):
    network = unfold.train("vamp_sbl", small_problem(), layers=1, **QUICK)
    rival = {"model": "lamp_sbl", "layers": 6, **BRIEFLY}
    report = unfold.evaluate(network, methods=[rival], bounds=[], trials=200, sweep={"m": [18]})
    assert [row["trained"] for row in report.summary] == ["at m=12", "on this problem"]
    printed = capsys.readouterr().out
    assert "lamp_sbl does better, but it is trained on this problem" in printed and "loses" not in printed


def test_a_network_loses_only_to_what_is_told_no_more(no_figures, capsys):
    network = unfold.train("lamp_sbl", unfold.Problem(m=40, n=60), layers=2, **QUICK)
    report = unfold.evaluate(network, trials=100, iterations=15)
    told = {row["method"]: row["told"] for row in report.summary}
    assert (told["checkpoint"], told["vamp_self_tuned"], told["vamp"]) == ("", "", "prior noise")
    printed = capsys.readouterr().out
    assert "Told the true prior and noise: vamp." in printed and "prior, noise and support: oracle." in printed
    assert "vamp does better, but it is told the true prior and noise" in printed
    assert "loses to vamp:" not in printed
    assert re.search("save_sbl does better, but it needs more iterations: .* after 2 iterations", printed)
    spoilt = unfold.train("lvamp", unfold.Problem(m=40, n=60), layers=3, **QUICK)
    for weights in spoilt.parameters():
        weights.add_(1)
    unfold.evaluate(spoilt, trials=100)
    assert "loses to vamp:" in capsys.readouterr().out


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


def test_training_examples_are_recognised_in_another_file(no_figures):
    rng = np.random.default_rng(0)
    examples, fresh = rng.normal(size=(2, 60, 20))
    examples[0] = fresh[-1] = 0
    unfold.train("vamp_sbl", small_problem(signals=examples), layers=1, out="run", **QUICK)
    np.savetxt("rounded.csv", rng.permutation(examples), "%.6g")
    for signals in ({"signal_file": "rounded.csv"}, {"signals": np.vstack([fresh, examples[5]]).astype("f4")}):
        with pytest.raises(unfold.InputError, match=r"trained or validated on \d+ of the 12 test examples"):
            unfold.evaluate("run", small_problem(**signals))
    for signals in (fresh, np.vstack([fresh[:48], examples[48:]])):
        assert unfold.evaluate("run", small_problem(signals=signals), [], trials=9, quiet=True).value("checkpoint") < 3


def test_a_moved_file_is_asked_for_only_if_it_is_needed(no_figures):
    Path("data").mkdir()
    np.savez("data/own.npz", A=np.eye(12, 20), X=np.random.default_rng(0).normal(size=(40, 20)))
    problem = unfold.Problem(matrix_file="data/own.npz:A", signal_file="data/own.npz:X")
    unfold.train("vamp_sbl", problem, layers=1, out="run", **QUICK)
    Path("data").rename("moved")
    network, moved = unfold.load("run"), {"signal_file": "moved/own.npz:X"}
    for changes, key in (({}, "signal_file"), (moved | {"shape": [4, 5]}, "matrix_file")):
        with pytest.raises(unfold.InputError, match=f"say where it is with problem.{key}="):
            problem_of(network, 0, **changes)
    unfold.evaluate(network, problem_of(network, 0, **moved), [], trials=9, out="report", quiet=True)
    assert "signal_file: own.npz:X" in Path("report/config.yaml").read_text()


def test_signals_that_repeat_by_nature_are_no_leak(no_figures):
    old, new = np.eye(20)[np.random.default_rng(0).integers(20, size=(2, 100))]
    network = unfold.train("vamp_sbl", small_problem(signals=old), layers=1, **QUICK)
    assert unfold.evaluate(network, small_problem(signals=new), [], trials=40, quiet=True).value("checkpoint") < 0


def test_a_table_that_is_open_elsewhere_does_not_end_a_sweep(no_figures, monkeypatch, capsys):
    replace = Path.replace

    def as_on_windows(path, target):
        if target.name == "results.csv" and target.exists():
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    unfold.evaluate(None, small_problem(), "lmmse", trials=9, sweep={"snr_db": [10, 20, 30]}, out="out", quiet=True)
    assert {line[-4:] for line in Path("out/results-2.csv").read_text().splitlines()[1:]} == {"10.0", "20.0", "30.0"}
    assert "newest rows are in results-2.csv" in capsys.readouterr().err


def test_a_stopped_sweep_keeps_its_finished_points(monkeypatch):
    measure = run._measure
    monkeypatch.setattr(run, "_measure", lambda *given: measure(*given) if given[3]["snr_db"] == 10 else sys.exit(130))
    with pytest.raises(SystemExit):
        unfold.evaluate(None, small_problem(), "lmmse", trials=9, sweep={"snr_db": [10, 20]}, out="out", quiet=True)
    assert Path("out/results.csv").read_text().splitlines()[1].endswith(",9,10.0")
