"""Task types: everything that differs between classification, regression and RL.

To add one, subclass `TaskType` and add its kinds of input to `InputKind` and `TASK_TYPES`. A new
selection metric needs a row in `scoring.SELECTION_METRIC_SIGNS`, and prediction from files needs
one in `input_readers.READERS_BY_KIND`.
"""

from experiments.builders.input_spec import InputKind, InputSpec
from experiments.builders.task_types.base import TaskType
from experiments.builders.task_types.classification import Classification
from experiments.builders.task_types.regression import Regression
from experiments.builders.task_types.reinforcement_learning import ReinforcementLearning

TASK_TYPES: dict[InputKind, type[TaskType]] = {
    "images": Classification,
    "features": Classification,
    "sinusoid": Regression,
    "table": Regression,
    "regression": Regression,
    "environment": ReinforcementLearning,
}


def get_task_type(input_spec: InputSpec) -> TaskType:
    """Returns the task type of the data that `input_spec` describes."""
    return TASK_TYPES[input_spec.kind](input_spec)
