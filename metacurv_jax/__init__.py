"""Meta-Curvature, SHOT and related meta-learning methods, as pure functions over pytrees."""

from metacurv_jax import diagnostics, rules
from metacurv_jax.adaptation.curvature import Factors, init_curvature, scale_by_curvature
from metacurv_jax.adaptation.inner_loop import adapt
from metacurv_jax.adaptation.masks import named
from metacurv_jax.adaptation.shot import Shot, ShotPretraining
from metacurv_jax.algorithms.methods import METHODS, Method, method
from metacurv_jax.algorithms.objective import Objective, OuterGradient
from metacurv_jax.core.host_tasks import pad_task
from metacurv_jax.core.losses import cross_entropy, masked_mean, squared_error
from metacurv_jax.core.padding import ABSENT_LOGIT
from metacurv_jax.core.types import Batch, MaskedBatch, MetaParams, Task
from metacurv_jax.execution.options import Execution, accelerate
from metacurv_jax.networks.base import Network
from metacurv_jax.networks.conversion import to_module, to_network
from metacurv_jax.networks.linen import from_flax
from metacurv_jax.rules import Rule
from metacurv_jax.training.learner import Learner, build
from metacurv_jax.training.optimizers import by_part, with_average
from metacurv_jax.training.outer_loop import State
from metacurv_jax.training.parallel import evaluator, trainer
from metacurv_jax.training.task_iterators import TaskIteratorError

__all__ = [
    "ABSENT_LOGIT",
    "METHODS",
    "Batch",
    "Execution",
    "Factors",
    "Learner",
    "MaskedBatch",
    "MetaParams",
    "Method",
    "Network",
    "Objective",
    "OuterGradient",
    "Rule",
    "Shot",
    "ShotPretraining",
    "State",
    "Task",
    "TaskIteratorError",
    "accelerate",
    "adapt",
    "build",
    "by_part",
    "cross_entropy",
    "diagnostics",
    "evaluator",
    "from_flax",
    "init_curvature",
    "masked_mean",
    "method",
    "named",
    "pad_task",
    "rules",
    "scale_by_curvature",
    "squared_error",
    "to_module",
    "to_network",
    "trainer",
    "with_average",
]
