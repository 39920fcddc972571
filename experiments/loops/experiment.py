"""One complete experiment: loading the data, training, testing, and writing the results."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.builders.datasets import load_dataset
from experiments.builders.evaluation_data import load_test_dataset
from experiments.builders.key_effects import check_config_effects
from experiments.builders.learners import (
    TracedHyperparameters,
    get_program_key,
    make_learner,
    make_method,
)
from experiments.builders.task_types import get_task_type
from experiments.builders.task_types.base import AnyLearner
from experiments.configuration.loading import is_built_in, load_config
from experiments.loops.baseline_start import apply_baseline_start
from experiments.loops.baselines import Baselines
from experiments.loops.evaluation import Evaluation, format_results, make_split_key
from experiments.loops.initialization import apply_init_from
from experiments.loops.program_cache import cache_gradient
from experiments.loops.training import PRETRAINING, TRAINING, Phase, run_phases
from experiments.loops.writer_plugin import bind_writer, flatten_test_scores, open_writer
from experiments.storage import schema, work_directory
from experiments.storage.metrics_log import read_metrics
from experiments.storage.run_outputs import RunOutputs
from experiments.utils import file_io, runtime
from experiments.utils.distributed import is_multi_host_launch
from experiments.utils.file_io import AnyPath, PathLike
from metacurv_jax.core.types import Metrics, Sampler

log = logging.getLogger(__name__)


class _PhasePrograms(NamedTuple):
    """`init(key, hyperparameters, meta)` and `train(state, key, step_count, hyperparameters)`."""

    init: Callable[..., mc.State]
    train: Callable[..., tuple[mc.State, Metrics]]


class Experiment:
    """The data and the compiled programs of a config, for any seed and `TracedHyperparameters`.

    Attributes:
        dataset: The training and validation data.
        task_type: The task type of the dataset.
    """

    def __init__(self, config: ConfigDict, program_directory: Path | None = None) -> None:
        """Loads the data and validates the config. It compiles nothing.

        Args:
            config: The experiment's config.
            program_directory: Where `program_cache` stores the lowered gradient. None disables it.

        Raises:
            ValueError: If the config or the data is invalid.
            OSError: If the data cannot be read.
        """
        # An invalid method or writer must fail before the data loads, which can be slow.
        make_method(config, TracedHyperparameters.from_config(config))
        bind_writer(config)
        self.dataset = dataset = load_dataset(config)
        self.task_type = get_task_type(dataset.input_spec)
        self._baselines = Baselines(config, dataset)
        self._validation = Evaluation(config, dataset, "val")
        test_dataset = load_test_dataset(config, dataset.make_record(), dataset)
        self._testing = Evaluation(config, test_dataset, "test")
        sampler, phase_names = dataset.make_sampler(config, "train"), [TRAINING]
        if config.shot.pretrain_steps:
            dataset.require_images("shot.pretrain_steps")
            phase_names.insert(0, PRETRAINING)
        self._programs = {
            name: self._make_programs(name, config, sampler, program_directory)
            for name in phase_names
        }

    def run(
        self, config: ConfigDict, workdir: PathLike | None, *, overwrite: bool = False
    ) -> dict[str, Any]:
        """Trains, or resumes training, and then tests the best checkpoints.

        Args:
            config: May differ from the constructor's in the seed and the `TracedHyperparameters`.
            workdir: The directory for checkpoints, metrics and results. None writes nothing.
            overwrite: Whether the results may replace files that the run did not write.

        Returns:
            The content of results.json. It has `val` only if there is a work directory.

        Raises:
            ValueError: If `workdir` holds an incompatible run or a user's file with the name of an
                output, if `apply_init_from` fails, or if training diverges.
            OSError: If `workdir` is locked or cannot be written.
        """
        phases = [self.make_phase(name, config) for name in self._programs]
        phases[0] = apply_baseline_start(config, self.dataset, self._baselines, phases[0])
        phases[0], data_record = apply_init_from(config, workdir, self.dataset, phases[0])
        testing = self._testing
        if config.model.init_from and (config.eval.data.name or config.eval.data.path):
            # The other dataset also loses the classes that the earlier runs have seen.
            testing = Evaluation(config, load_test_dataset(config, data_record), "test")
        with (
            open_workdir(workdir, config, data_record, overwrite=overwrite) as outputs,
            open_writer(config, workdir, config.shot.pretrain_steps) as write_metrics,
        ):
            run_state = run_phases(phases, outputs.workdir if outputs else None, write_metrics)
            hyperparameters = TracedHyperparameters.from_config(config)
            test_results, episode_metrics = testing.test(run_state.best, hyperparameters)
            if skipped_count := int(run_state.state.skipped):
                log.warning("Skipped %d steps with non-finite gradients.", skipped_count)
            results = {"step": run_state.step, **test_results, "skipped_steps": skipped_count}
            results |= self._baselines.compare(testing, episode_metrics)
            if run_state.step < config.train.steps:
                results["stopped_early"] = True
            if outputs:
                results["val"] = _read_validation_metrics(outputs.workdir, results["best_step"])
                outputs.write(schema.TEST_EPISODES_FILE, file_io.encode_arrays(episode_metrics))
                outputs.write(schema.RESULTS_FILE, file_io.encode_json(results))
            write_metrics(TRAINING, run_state.step, flatten_test_scores(results))
        return results

    def make_phase(self, name: str, config: ConfigDict) -> Phase:
        """Binds the programs of a phase to a seed and hyperparameters.

        Args:
            name: `TRAINING`, or `PRETRAINING` if the config has `shot.pretrain_steps`.
            config: As for `run`.
        """
        programs, hyperparameters = self._programs[name], TracedHyperparameters.from_config(config)
        seed_key = make_split_key(config.seed, "train")
        init_key, training_key, pretraining_key = jax.random.split(seed_key, 3)
        key = pretraining_key if name == PRETRAINING else training_key
        return Phase(
            name,
            step_count=config.shot.pretrain_steps if name == PRETRAINING else config.train.steps,
            validation_interval=config.eval.every,
            init_state=lambda meta: programs.init(init_key, hyperparameters, meta),
            train=lambda state, step_count: programs.train(state, key, step_count, hyperparameters),
            validate=functools.partial(self._validation.validate, hyperparameters=hyperparameters),
            selection_metric=None if config.data.train_on_val else self.task_type.selection_metric,
            max_stale_validations=config.train.early_stopping,
        )

    def _make_programs(
        self, phase_name: str, config: ConfigDict, sampler: Sampler, program_directory: Path | None
    ) -> _PhasePrograms:
        task_type, input_spec = self.task_type, self.dataset.input_spec

        def build_learner(hyperparameters: TracedHyperparameters) -> AnyLearner:
            pretraining = phase_name == PRETRAINING
            learner = make_learner(config, input_spec, hyperparameters, pretraining=pretraining)
            return task_type.with_ways(learner, config.train.ways)

        @jax.jit
        def init(
            key: jax.Array, hyperparameters: TracedHyperparameters, meta: mc.MetaParams | None
        ) -> mc.State:
            learner = build_learner(hyperparameters)
            return learner.init(key, task_type.make_example_task(config), meta)

        # Errors that depend on the parameters must be raised before a work directory is created.
        abstract_key = jax.eval_shape(jax.random.key, 0)
        init.eval_shape(abstract_key, TracedHyperparameters.from_config(config), None)

        build_training_learner: Callable[..., AnyLearner] = build_learner
        # A program with adapters contains the frozen blocks, which are too large to store.
        if program_directory and task_type.supports_program_cache and not config.model.lora_rank:
            cache_key = repr((phase_name, get_program_key(config), input_spec, self.dataset.rotate))
            build_training_learner = cache_gradient(build_learner, cache_key, program_directory)
        return _PhasePrograms(init, mc.trainer(build_training_learner, sampler, config.train.tasks))


def launch_experiment(
    config_name: str,
    overrides: Mapping[str, Any],
    workdir: PathLike | None,
    distributed_options: Mapping[str, str],
    *,
    overwrite: bool = False,
) -> None:
    """Starts JAX, runs an experiment, and prints its results from the first process.

    Call it before any other use of JAX in this process.

    Args:
        config_name: A config file or the name of a shipped config, with an optional `:variant`.
        overrides: Config values by dotted key.
        workdir: As for `Experiment.run`.
        distributed_options: Arguments of `jax.distributed.initialize`. Slurm and TPU pods need
            none.
        overwrite: As for `Experiment.run`.

    Raises:
        ValueError: If the config, the data or `workdir` is invalid, or training diverges.
        OSError: If a file cannot be read or written.
    """
    config = load_config(config_name, overrides)
    workdir = file_io.to_path(workdir) if workdir else None
    is_distributed = distributed_options or is_multi_host_launch()
    cache_directory = runtime.start_jax(config, distributed_options if is_distributed else None)
    config = check_config_effects(config_name, overrides, config, workdir)
    if workdir:
        config = check_launch(workdir, "main", config, overwrite=overwrite)
    else:
        log.warning(
            "No --workdir is set, so nothing will be kept: no checkpoint, metrics or results."
        )
    experiment = Experiment(config, cache_directory if is_built_in(config_name, config) else None)
    results = experiment.run(config, workdir, overwrite=overwrite)
    if jax.process_index() == 0:
        print(format_results(results, experiment.task_type))


def check_launch(
    workdir: AnyPath, program: str, config: ConfigDict, *, overwrite: bool
) -> ConfigDict:
    """Makes the checks of `open_workdir` that need no data, whose loading can be slow.

    Args:
        workdir: A work directory, which need not exist.
        program: As for `open_workdir`.
        config: The config of this launch.
        overwrite: As for `open_workdir`.

    Returns:
        `config` with the values that it inherits from the stored run.

    Raises:
        ValueError: If the run cannot start or resume in `workdir`.
    """
    config = work_directory.inherit_stored_values(workdir, config)
    work_directory.check_config(workdir, config)
    RunOutputs(workdir, program, config, overwrite).check()
    return config


@contextlib.contextmanager
def open_workdir(
    workdir: PathLike | None,
    config: ConfigDict,
    data_record: dict[str, Any],
    program: str = "main",
    *,
    overwrite: bool = False,
) -> Iterator[RunOutputs | None]:
    """Locks a work directory, and records the run in it.

    Args:
        workdir: The directory, or None to write nothing.
        config: The run's config.
        data_record: The description of the run's data; see `schema.RunRecord`.
        program: The command that owns the directory: "main" or "pretrain".
        overwrite: Whether the run's outputs may replace files that it did not write.

    Yields:
        The run's outputs in the first process, and None in the others or without `workdir`.

    Raises:
        ValueError: If the directory holds an incompatible run, or `RunOutputs.check` fails.
        WorkdirLockedError: If another job holds the lock.
    """
    if workdir is None or jax.process_index():
        yield None
        return
    outputs = RunOutputs(file_io.to_path(workdir), program, config, overwrite)
    work_directory.check_path(outputs.workdir)
    with work_directory.lock_workdir(outputs.workdir):
        outputs.check()
        work_directory.initialize_workdir(outputs.workdir, program, config, data_record)
        yield outputs


def _read_validation_metrics(workdir: AnyPath, step: int) -> dict[str, float]:
    return {
        key.removeprefix("val."): value
        for record in read_metrics(workdir)
        if (record["phase"], record["step"]) == (TRAINING, step)
        for key, value in record.items()
        if key.startswith("val.")
    }
