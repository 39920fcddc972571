"""The five workloads. Each is one outer step of second-order MC2 in float32.

This module does not import JAX, because the PyTorch peers may run in an environment without it.
"""

import dataclasses
import math

import numpy as np

# Arrays in Flax's layouts, with names such as "params/Conv_0/kernel", "rule/Conv_0/kernel/o" and
# "support/x".
Arrays = dict[str, np.ndarray]

# The names of the support inputs, support targets, query inputs and query targets.
TASK_ARRAY_NAMES = ("support/x", "support/y", "query/x", "query/y")
# The name prefixes of the network parameters and of the curvature.
META_PREFIXES = ("params/", "rule/")


@dataclasses.dataclass(frozen=True)
class Workload:
    """The network and the sizes of one benchmarked outer step.

    Attributes:
        config_name: The shipped config that `get_config_overrides` applies to.
        input_shape: The shape of one example.
        ways: The number of classes in a task, or 1 for regression.
        shots: The number of support examples per class.
        queries: The number of query examples per class.
        task_count: The number of tasks in an outer step.
        inner_steps: The number of inner steps.
        inner_rate: The inner learning rate.
        hidden_widths: The hidden layer widths of an MLP. If empty, the network is Conv4-64.
        pooled: Whether Conv4 downsamples by max-pooling instead of by strides.
    """

    config_name: str
    input_shape: tuple[int, ...]
    ways: int
    shots: int
    queries: int
    task_count: int
    inner_steps: int
    inner_rate: float
    hidden_widths: tuple[int, ...] = ()
    pooled: bool = False

    @property
    def is_regression(self) -> bool:
        """Whether the targets are real values instead of class labels."""
        return self.ways == 1

    @property
    def is_convolutional(self) -> bool:
        """Whether the network is Conv4 instead of an MLP."""
        return not self.hidden_widths

    def get_config_overrides(self) -> dict[str, object]:
        """Returns the keys and values that make the config `config_name` run this workload."""
        names = ("shots", "queries") if self.is_regression else ("ways", "shots", "queries")
        sizes = {f"data.{name}": getattr(self, name) for name in names}
        inner_loop = {"inner.steps": self.inner_steps, "inner.rate": self.inner_rate}
        return {"method": "mc2", "train.tasks": self.task_count, **sizes, **inner_loop}

    def count_flops(self) -> float:
        """Returns the FLOPs of a step's matrix products, if each task computes a full gradient."""
        task_flops = 0.0
        for index, (position_count, window_size, fan_in, fan_out) in enumerate(self._list_layers()):
            weight_count = window_size * fan_in * fan_out
            # Products per example. The gradient of the first layer's input is never computed.
            support_products, query_products = (9, 3) if index else (4, 2)
            product_count = self.ways * (
                support_products * self.inner_steps * self.shots + query_products * self.queries
            )
            factor_rows = fan_in + fan_out + (window_size if window_size > 1 else 0)
            uses_per_weight = position_count * product_count + 3 * self.inner_steps * factor_rows
            task_flops += 2 * weight_count * uses_per_weight
        return self.task_count * task_flops

    def _list_layers(self) -> list[tuple[int, int, int, int]]:
        """Returns each layer's output position count, window size, fan-in and fan-out."""
        if not self.is_convolutional:
            widths = (*self.input_shape, *self.hidden_widths, self.ways)
            return [(1, 1, widths[i], widths[i + 1]) for i in range(len(widths) - 1)]
        layers, image_size = [], self.input_shape[0]
        for channel_count in (self.input_shape[-1], 64, 64, 64):
            image_size = image_size if self.pooled else math.ceil(image_size / 2)
            layers.append((image_size**2, 9, channel_count, 64))
            image_size = image_size // 2 if self.pooled else image_size
        return [*layers, (1, 1, 64 * image_size**2 if self.pooled else 64, self.ways)]


WORKLOADS = {
    "sinusoid": Workload("sinusoid", (1,), 1, 10, 10, 25, 1, 0.01, hidden_widths=(40, 40)),
    "omniglot_5_1": Workload("omniglot", (28, 28, 1), 5, 1, 1, 32, 1, 0.4),
    "omniglot_20_5": Workload("omniglot", (28, 28, 1), 20, 5, 5, 32, 1, 0.4),
    "miniimagenet": Workload("miniimagenet", (84, 84, 3), 5, 1, 15, 4, 3, 0.01, pooled=True),
    "features": Workload("features", (640,), 5, 1, 15, 16, 5, 0.01, hidden_widths=(1024,)),
}


def make_random_tasks(workload: Workload) -> Arrays:
    """Generates the tasks of one outer step. Their values do not affect the step time.

    Args:
        workload: Determines the shapes.

    Returns:
        The arrays of `TASK_ARRAY_NAMES`. Inputs have shape (tasks, examples, *input_shape). Targets
        have that shape too for regression, and (tasks, examples) for classification.
    """
    rng, arrays = np.random.default_rng(0), {}
    for set_name, per_class_count in (("support", workload.shots), ("query", workload.queries)):
        shape = (workload.task_count, workload.ways * per_class_count, *workload.input_shape)
        inputs = rng.random(shape, np.float32)
        labels = np.tile(np.arange(workload.ways), (workload.task_count, per_class_count))
        arrays[f"{set_name}/x"] = inputs
        arrays[f"{set_name}/y"] = np.sin(5 * inputs) if workload.is_regression else labels
    return arrays


def make_random_examples(input_shape: tuple[int, ...], ways: int) -> tuple[np.ndarray, np.ndarray]:
    """Generates a dataset of `5 * ways` classes with 40 examples each.

    Args:
        input_shape: The shape of one example.
        ways: The number of classes in a task.

    Returns:
        The uint8 inputs, of shape (examples, *input_shape), and the labels, of shape (examples,).
    """
    labels = np.repeat(np.arange(5 * ways), 40)
    return np.random.default_rng(0).integers(0, 256, (len(labels), *input_shape), np.uint8), labels


def make_check_inputs(workload: Workload, arrays: Arrays) -> tuple[Workload, Arrays]:
    """Reduces a workload to the two float64 tasks on which gradients are compared.

    In float32, rounding flips ReLU and max-pooling decisions, which would hide small errors.

    Args:
        workload: The workload to reduce.
        arrays: Its tasks, and optionally its parameters and curvature.

    Returns:
        The workload with `task_count=2`, and `arrays` in float64 with only the first two tasks.
    """
    arrays = {name: x[:2] if name in TASK_ARRAY_NAMES else x for name, x in arrays.items()}
    arrays = {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in arrays.items()}
    return dataclasses.replace(workload, task_count=2), arrays


def compute_relative_error(actual: Arrays, expected: Arrays) -> float:
    """Compares two meta-gradients, separately for the parameters and for the curvature.

    Args:
        actual: The gradient to check. It has every name of `expected`, with the same shape.
        expected: The reference gradient.

    Returns:
        The larger of the two relative L2 errors, or NaN if either is NaN.
    """

    def compute_error(prefix: str) -> float:
        names = [name for name in expected if name.startswith(prefix)]
        actual_vector, expected_vector = (
            np.concatenate([arrays[name].ravel() for name in names])
            for arrays in (actual, expected)
        )
        return np.linalg.norm(actual_vector - expected_vector) / np.linalg.norm(expected_vector)

    return float(np.max([compute_error(prefix) for prefix in META_PREFIXES]))
