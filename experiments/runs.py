"""A trained run, for use from Python.

>>> predictor = Run("runs/mine").adapt("examples/")  # doctest: +SKIP
>>> predictor.label("new/")  # doctest: +SKIP
[Prediction(file='new/1.jpg', label='cat', probability=0.97), ...]
"""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.builders.image_encoder import get_encoder
from experiments.builders.input_spec import InputSpec
from experiments.builders.learners import TracedHyperparameters, make_learner, with_steps
from experiments.builders.task_types import get_task_type
from experiments.builders.task_types.base import AnyLearner
from experiments.inference.input_readers import (
    Source,
    SupportTasks,
    Targets,
    list_paths,
    read_support,
)
from experiments.inference.multi_task import MultiTaskPredictor
from experiments.inference.predictor import Predictor, SingleTaskPredictor
from experiments.storage import checkpoints, schema, work_directory
from experiments.storage.run_outputs import list_data_paths
from experiments.storage.run_state import BestCheckpoints, RunState
from experiments.utils import file_io
from metacurv_jax.data.sampling import to_model_inputs

log = logging.getLogger(__name__)

_MAX_CACHED_LEARNERS = 8


class _AdaptationPrograms(NamedTuple):
    """A learner, which owns the compiled programs of its `adapt`, and its `predict` over tasks."""

    learner: mc.Learner
    predict_tasks: Callable[..., jax.Array]


class Run:
    """The config and the best-validated parameters of a work directory. It needs no dataset.

    Attributes:
        workdir: The work directory.
        config: The stored config.
        data_record: The description of the training data in run.json.
        input_spec: The inputs of the model.
        task_type: The task type of those inputs.
    """

    def __init__(self, workdir: file_io.PathLike) -> None:
        """Reads the config of a run. The checkpoint is read on first use.

        Args:
            workdir: The `--workdir` of a training command, which may be a `gs://` path.

        Raises:
            ValueError: If the directory holds no run, or one of a newer format.
        """
        self.workdir = file_io.to_path(workdir)
        self.config, self.data_record = work_directory.read_run(self.workdir)
        self.input_spec = InputSpec.from_json(self.data_record["inputs"])
        self.task_type = get_task_type(self.input_spec)
        self._adaptation_programs: dict[tuple[int | None, str], _AdaptationPrograms] = {}

    @functools.cached_property
    def learner(self) -> AnyLearner:
        """The `mc.Learner` or `rl.PolicyLearner` that the run was trained with."""
        return self._make_learner(self.config)

    @functools.cached_property
    def progress(self) -> RunState:
        """The latest checkpoint.

        Raises:
            ValueError: If there is no valid checkpoint, or the run is a backbone.
        """

        def init_state() -> mc.State:
            example_task = self.task_type.make_example_task(self.config)
            return self.learner.init(jax.random.key(0), example_task)

        if work_directory.read_record(self.workdir)["program"] != "main":
            raise ValueError(
                f"{self.workdir} holds a backbone. Train on its {schema.FEATURES_FILE} first."
            )
        template = RunState.create(jax.eval_shape(init_state))
        run_state = checkpoints.restore_checkpoint(
            self.workdir / schema.CHECKPOINT_DIRECTORY, template
        )
        if run_state is None:
            raise ValueError(f"{self.workdir} has no checkpoint yet. Train it for longer.")
        return run_state

    @property
    def best(self) -> BestCheckpoints:
        """The best-validated checkpoints.

        Raises:
            ValueError: If the training phase has not been validated yet.
        """
        if self.config.shot.pretrain_steps and not self.progress.phase:
            raise ValueError(
                f"{self.workdir} is still in SHOT_p's pretraining phase. Train it for longer."
            )
        if self.progress.validated < min(1, self.config.train.steps):  # Step 0 is untrained.
            raise ValueError(f"{self.workdir} has not been validated yet. Train it for longer.")
        return self.progress.best

    @property
    def meta(self) -> mc.MetaParams:
        """The meta-parameters of the best checkpoint."""
        return self.best.get_ranked_params()[0]

    def adapt(self, support: Source, targets: Targets | None = None) -> Predictor:
        """Adapts the best checkpoint to labeled examples.

        Args:
            support: A directory or zip archive with a subdirectory for each class, an .npz file
                with `x` and `y`, or a table. With `targets`, an array of shape (count, ...) or a
                list of image files.
            targets: A label, or for regression a number, for each example.

        Returns:
            The adapted model. If a table has several tasks, each query gets the model that is
            adapted to the rows of its own task.

        Raises:
            ValueError: If the run is a policy, or the support set does not match the model.
        """
        task_type = self.task_type.require_supervised()
        examples, raw_targets, row_tasks = read_support(
            support, targets, self.input_spec, self.config
        )
        encoded_targets, labels = task_type.encode_targets(raw_targets, len(examples))
        if self.config.model.normalization == "transductive":
            log.info("The run was transductive. Queries now use the support set's statistics.")
        learner, predict_tasks = self._get_adaptation_programs(len(labels) or None)
        tasks = SupportTasks(self.config.data.task, frozenset(row_tasks))
        if len(tasks.names) > 1:
            predict_fn = functools.partial(predict_tasks, self.meta)
            return MultiTaskPredictor(
                labels, task_type, tasks, predict_fn, mc.Batch(examples, encoded_targets), row_tasks
            )
        encoder = None
        if self.input_spec.backbone:
            encoder = get_encoder(self.config.model.backbone, self.input_spec)
            examples = encoder.encode(examples)
        batch = mc.Batch(to_model_inputs(jnp.asarray(examples)), encoded_targets)
        apply_fn, input_paths = learner.adapt(self.meta, batch), self.list_input_paths(support)
        return SingleTaskPredictor(labels, task_type, tasks, apply_fn, input_paths, encoder)

    def list_input_paths(self, source: Source) -> list[file_io.PathLike]:
        """Returns the paths of this run, its dataset and `source`, which no output may replace."""
        return [
            self.workdir,
            *work_directory.list_run_paths(self.workdir),
            *list_data_paths(self.config),
            *list_paths(source),
        ]

    def _make_learner(self, config: ConfigDict) -> AnyLearner:
        return make_learner(config, self.input_spec, TracedHyperparameters.from_config(config))

    def _get_adaptation_programs(self, ways: int | None) -> _AdaptationPrograms:
        key = ways, repr(self.config.to_dict())  # The caller may have changed `config`.
        if (programs := self._adaptation_programs.pop(key, None)) is None:
            config = self.config.copy_and_resolve_references()
            config.model.normalization = "support"
            learner = self.task_type.with_ways(self._make_learner(config), ways)
            learner = with_steps(learner, config.eval.inner_steps)
            predict_tasks = jax.jit(jax.vmap(learner.predict, in_axes=(None, 0, 0)))
            programs = _AdaptationPrograms(learner, predict_tasks)
        entries = [*self._adaptation_programs.items(), (key, programs)]
        self._adaptation_programs = dict(entries[-_MAX_CACHED_LEARNERS:])
        return programs
