"""The selection and pairing of a sweep's rows."""

import csv
import json

import numpy as np
import pytest
from scipy import stats

from experiments.sweeps import summary
from experiments.sweeps.trials import SearchSpace, generate_trials
from tests.helpers import write_bytes


def write_results(workdir, validation_loss, **episode_scores):
    intervals = {name: {"mean": np.mean(scores)} for name, scores in episode_scores.items()}
    results = {"val": {"loss": validation_loss}, "test": intervals}
    write_bytes(workdir / "results.json", json.dumps(results).encode())
    np.savez(workdir / "test_episodes.npz", **episode_scores)


def summarize_as_csv_rows(trials, directory):
    records = summary.build_summary_records(summary.group_trials(trials, directory))
    _, contents = summary.format_summary(records)
    return list(csv.DictReader(contents["summary.csv"].decode().splitlines()))


def test_options_are_selected_by_validation_and_losses_are_compared_unpaired(tmp_path):
    grid = {"loss": "losses:first,losses:second", "method_options.rank": "1,2"}
    trials = generate_trials("sinusoid", {"eval.metrics": "metrics:psnr"}, SearchSpace(grid))
    for index, trial in enumerate(trials):
        write_results(tmp_path / trial.name, -index, loss=[1.0, 2.0], psnr=[index, index + 2.0])
    rows = summarize_as_csv_rows(trials, tmp_path)
    assert [row["test_psnr_mean"] for row in rows] == ["", "2", "", "4"]
    assert [row["difference_mean"] for row in rows] == [""] * 4


def test_variants_form_separate_groups_and_pair_only_on_equal_episodes(tmp_path):
    trials = generate_trials("omniglot", {}, SearchSpace({"variant": ",paper,paper_20way"}))
    base, paper, paper_20way = summary.group_trials(trials, tmp_path)
    assert len({base.group_key, paper.group_key, paper_20way.group_key}) == 3
    assert base.episode_key == paper.episode_key != paper_20way.episode_key
    assert base.settings == {"variant": ""}


def test_summary_selects_by_validation_and_reports_paired_differences(tmp_path):
    grid = {"method": "maml,mc2", "train.rate": "0.1,0.2", "seed": "0,1,2"}
    trials = generate_trials("sinusoid", {}, SearchSpace(grid))
    generator, test_losses = np.random.default_rng(0), {}
    for trial in trials:
        method, rate, _ = trial.settings.values()
        # The higher rate has the better test loss and the worse validation loss.
        losses = generator.normal(1 - rate, 0.01, 5)
        test_losses.setdefault((method, rate), []).append(losses.mean())
        write_results(tmp_path / trial.name, rate, loss=losses)
    rows = summarize_as_csv_rows(trials, tmp_path)
    assert [row["train.rate"] for row in rows if row["test_mean"]] == ["0.1", "0.1"]
    paired_test = stats.ttest_rel(test_losses["mc2", 0.1], test_losses["maml", 0.1])
    low, high = paired_test.confidence_interval()
    assert float(rows[2]["difference_mean"]) == pytest.approx((low + high) / 2)
    assert float(rows[2]["difference_ci95"]) == pytest.approx((high - low) / 2)
