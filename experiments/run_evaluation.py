"""Tests a stored run again. It is separate from `runs`, so that prediction imports no datasets."""

import logging
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from experiments.builders.evaluation_data import load_recorded_dataset, load_test_dataset
from experiments.builders.key_effects import check_settings
from experiments.builders.learners import TracedHyperparameters
from experiments.configuration.loading import override_config
from experiments.loops.baselines import Baselines
from experiments.loops.evaluation import Evaluation, format_results
from experiments.runs import Run
from experiments.storage import work_directory
from experiments.storage.run_outputs import list_data_paths
from experiments.utils import file_io, runtime

log = logging.getLogger(__name__)

_EVALUATION_KEY_PREFIXES = (
    "eval.",
    "execution.",
    "data.path",
    "data.cache",
    "data.stream",
    "model.normalization",
    "model.backbone",
)


def override_evaluation_config(run: Run, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a run's config with overrides that affect only its evaluation.

    Args:
        run: A stored run.
        overrides: Config values by dotted key.

    Raises:
        ValueError: If a key or a value is invalid, or training has fixed the key.
    """
    config = override_config(run.config, overrides)
    for key in overrides:
        if not key.startswith(_EVALUATION_KEY_PREFIXES):
            raise ValueError(
                f"{key} cannot change after training. "
                f"These keys can: {', '.join(_EVALUATION_KEY_PREFIXES)}."
            )
    return config


def evaluate_run(run: Run, config: ConfigDict) -> dict[str, Any]:
    """Tests a stored run again, without modifying its work directory.

    Args:
        run: A stored run.
        config: `run.config`, or the result of `override_evaluation_config`.

    Returns:
        The test entries of results.json.

    Raises:
        ValueError: If the test data has changed or does not fit the model.
    """
    dataset = None
    if config.eval.baselines and (run.input_spec.has_features or run.input_spec.kind == "table"):
        try:
            dataset = load_recorded_dataset(config, run.data_record)
        except (ValueError, OSError) as error:
            if not (config.eval.data.name or config.eval.data.path):
                raise
            log.warning("There are no baselines, because they need the training data: %s", error)
    testing = Evaluation(config, load_test_dataset(config, run.data_record, dataset), "test")
    results, episode_metrics = testing.test(run.best, TracedHyperparameters.from_config(config))
    if dataset:
        results |= Baselines(config, dataset).compare(testing, episode_metrics)
    return results


def print_evaluation(
    workdir: str, overrides: Mapping[str, Any], output_path: str | None, *, overwrite: bool = False
) -> None:
    """Starts JAX, tests a stored run again, and prints the scores.

    Args:
        workdir: The work directory of a trained run.
        overrides: As for `override_evaluation_config`.
        output_path: A JSON file for the results, or None.
        overwrite: Whether `output_path` may replace a file that this command did not write.

    Raises:
        ValueError: If `workdir` has no run, an override is invalid, the test data has changed, or
            `output_path` is an input or a file of the user's.
    """
    run = Run(workdir)
    config = override_evaluation_config(run, overrides)
    inputs = [run.workdir, *work_directory.list_run_paths(run.workdir), *list_data_paths(config)]
    if output_path:
        file_io.check_output(output_path, overwrite=overwrite, inputs=inputs)
    runtime.start_jax(config)
    check_settings(overrides, [config], program="evaluate")
    results = evaluate_run(run, config)
    if work_directory.read_current_results(run.workdir) is None:
        log.warning(
            "The run is unfinished. These are the scores of its best checkpoint up to step %d.",
            run.progress.step,
        )
    print(format_results(results, run.task_type))
    if output_path:
        content = file_io.encode_json(results)
        file_io.write_output(output_path, content, overwrite=overwrite, inputs=inputs)
