"""The figures that compare settings."""

import numpy as np
import pytest

from experiments.reporting.curves import plot_inner_steps, plot_learning_curves


def make_records(name, values):
    return [{"step": i, "seconds": float(i), name: value} for i, value in enumerate(values)]


@pytest.mark.parametrize(("loss", "expected_scale"), [(0.5, "log"), (-20.0, "linear")])
def test_loss_axis_is_logarithmic_only_without_negative_losses(loss, expected_scale):
    records = {"first": [make_records("val.loss", [1.0, loss])]}
    figure = plot_learning_curves(records, "loss", "loss")
    assert {axis.get_yscale() for axis in figure.axes} == {expected_scale}


def test_seeds_become_a_mean_with_a_band_above_a_chance_line():
    seeds = [make_records("val.accuracy", values) for values in ([0.4, 0.6, 0.9], [0.6, 0.8])]
    figure = plot_learning_curves({"run": seeds}, "loss", "accuracy", chance=0.2)
    assert [axis.get_xlabel() for axis in figure.axes] == ["step", "seconds"]
    mean_line, chance_line = figure.axes[0].lines
    np.testing.assert_allclose(mean_line.get_ydata(), [0.5, 0.7, 0.9])
    np.testing.assert_allclose(chance_line.get_ydata(), 0.2)
    band = figure.axes[0].collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 1, 1]) == {0.6, 0.8}
    np.testing.assert_allclose(figure.axes[1].lines[0].get_ydata(), [0.4, 0.6, 0.9])


def test_panels_with_one_point_are_dropped():
    one_step = {"loss": [2.0, 1.0], "support_loss": [2.0, 0.5], "cosine": [1.0]}
    figure = plot_inner_steps({"run": [one_step]}, "loss")
    assert [axis.get_ylabel() for axis in figure.axes] == ["query loss", "support loss"]
    assert plot_inner_steps({"run": [{"loss": [2.0], "cosine": []}]}, "loss") is None
