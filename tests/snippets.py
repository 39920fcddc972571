"""Extracts the Python snippets of the manual, and checks what each page's snippets compute.

    python -m tests.snippets PAGE_NAME SOURCE

runs SOURCE and then the check of that page. The checks read only printed values and variables that
the released snippets in tests/released/ define too.
"""

import re
import sys

import jax
import numpy as np

import metacurv_jax as mc
from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The blocks of a page form one program. Blocks marked `py` need user files, and are skipped.
SNIPPETS = {
    page.stem: "\n".join(blocks)
    for page in PAGES
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


def assert_snippet_passes_check(page_name, source):
    """Runs `source` and its check in a new process, so that it has JAX's default settings."""
    run_python("-m", "tests.snippets", page_name, source)


def evaluate_before_and_after(namespace, sampler, metric_name, state):
    """Returns the mean metric of the untrained learner and of `state`, on the same 200 tasks."""
    learner, key = namespace["learner"], namespace["key"]
    evaluate = mc.evaluator(learner.evaluate, sampler, 200)
    initial_state = learner.init(key, sampler(key))
    return [float(evaluate(x.meta, key)[metric_name].mean()) for x in (initial_state, state)]


def assert_step_count(state, expected_count):
    assert (int(state.step), int(state.skipped)) == (expected_count, 0)


def check_readme(namespace, printed_values):
    (test_loss,) = printed_values
    assert_step_count(namespace["state"], 2000)
    assert 0 < test_loss < 0.3, test_loss  # It is 0.15, and above 4 without training.
    for factor in jax.tree.leaves(namespace["state"].meta.rule):
        identity = np.eye(len(factor)) if factor.ndim == 2 else 1
        assert np.abs(factor - identity).max() > 1e-3, "A curvature factor was not trained."


def compute_linear_task_loss(values, task):
    """Computes `task_loss` of docs/api.md in float64 NumPy, without the library."""
    kernel, bias, input_factor, output_factor, bias_multiplier = values
    x, y, query_x, query_y = (np.asarray(array, float) for array in (*task.support, *task.query))
    for _ in range(3):
        residuals = kernel * x + bias - y
        kernel -= 0.01 * input_factor * output_factor * np.mean(2 * residuals * x)
        bias -= 0.01 * bias_multiplier * np.mean(2 * residuals)
    return np.mean((kernel * query_x + bias - query_y) ** 2)


def check_api(namespace, printed_values):
    (params_gradient, curvature_gradient), test_accuracy = printed_values
    task = namespace["data"].Sinusoids()(namespace["key"])
    initial_values = np.array([0.0, 0.0, 1.0, 1.0, 1.0])
    expected_gradient = [
        (
            compute_linear_task_loss(initial_values + offset, task)
            - compute_linear_task_loss(initial_values - offset, task)
        )
        / 2e-6
        for offset in 1e-6 * np.eye(5)
    ]
    factors = curvature_gradient["kernel"].by_role
    gradient = [params_gradient["kernel"], params_gradient["bias"]]
    gradient += [factors["i"], factors["o"], curvature_gradient["bias"]]
    np.testing.assert_allclose([x.item() for x in gradient], expected_gradient, rtol=1e-3)

    state = namespace["state"]
    assert_step_count(state, 100)
    assert 0.4 < test_accuracy <= 1, test_accuracy  # It is 0.44, and chance is 0.2.
    before, after = evaluate_before_and_after(namespace, namespace["held_out"], "accuracy", state)
    assert after > before + 0.05, (before, after)  # It rises from 0.36 to 0.46.


def check_reinforcement_learning(namespace, printed_values):
    family, key, state = namespace["family"], namespace["key"], namespace["state"]
    masses = jax.vmap(family)(jax.random.split(key, 100)).params.m
    assert 0.5 <= masses.min() < 0.75 and 1.75 < masses.max() <= 2, masses
    assert_step_count(state, 5)
    # An untrained policy gets a reward of about -6 in each of the pendulum's 50 time steps.
    np.testing.assert_allclose(printed_values, [-300, -300], atol=50)
    # The snippet's five outer steps are too few to show learning, so continue its training.
    state, _ = mc.trainer(namespace["learner"], family, 4)(state, key, 100)
    before, after = evaluate_before_and_after(namespace, family, "return", state)
    assert after > before + 10, (before, after)  # It rises from -308 to -285.


def check_models(namespace, printed_values):
    state = namespace["state"]
    assert_step_count(state, 1000)
    before, after = evaluate_before_and_after(namespace, namespace["sampler"], "loss", state)
    assert after < 0.3 * before, (before, after)  # It falls from 5.8 to 1.0.
    trained_kernel = namespace["trained_model"].output.kernel[...]
    np.testing.assert_array_equal(trained_kernel, state.meta.params["output"]["kernel"])


def check_tasks(namespace, printed_values):
    accuracy, regression_loss = printed_values
    assert_step_count(namespace["state"], 200)
    before, _ = evaluate_before_and_after(
        namespace, namespace["sampler"], "accuracy", namespace["state"]
    )
    assert accuracy > before + 0.05, (before, accuracy)
    assert_step_count(namespace["regressor_state"], 300)
    assert regression_loss < 0.25, regression_loss  # It is 0.14, and 0.37 without training.
    logits, labels = np.array([[1.0, 3.0, mc.ABSENT_LOGIT], [9.0, 0.0, 0.0]]), np.array([0, 0])
    loss = namespace["smoothed_cross_entropy"](logits, labels, np.array([True, False]))
    np.testing.assert_allclose(loss, np.logaddexp(1, 3) - 0.95 * 1 - 0.05 * 3, rtol=1e-6)


CHECKS = {
    "README": check_readme,
    "api": check_api,
    "models": check_models,
    "reinforcement-learning": check_reinforcement_learning,
    "tasks": check_tasks,
}


def run_snippet_and_check(page_name, source):
    printed_values = []
    namespace = {"__name__": "__main__", "print": lambda *values: printed_values.extend(values)}
    exec(compile(source, page_name, "exec"), namespace)
    CHECKS[page_name](namespace, printed_values)


if __name__ == "__main__":
    run_snippet_and_check(*sys.argv[1:])
