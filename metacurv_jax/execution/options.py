"""Options that change the speed and memory use of a step, but not the function it computes."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from metacurv_jax.core import backends
from metacurv_jax.core.interpreter import Replacements, rewrite_primitives
from metacurv_jax.core.types import PyTree
from metacurv_jax.execution.ops import convolution, first_layer, pooling


@dataclasses.dataclass(frozen=True)
class Execution:
    """Execution options of a learner. The defaults depend on the platform and the network.

    Attributes:
        layers: `"auto"` and `"rewritten"` replace convolutions and max pooling with implementations
            whose derivatives stay fast with per-task weights. `"native"` uses XLA's.
        low_rank: Whether to adapt wide layers without materializing their gradients, where that is
            faster.
        chunk: The number of tasks that are vectorized together. None derives it from the memory
            use of one task.
        remat: Whether to recompute inner steps in the outer backward pass, to save memory.
        dtype: The network's computation dtype, such as `"bfloat16"`, which changes rounding.
            Parameters, curvature factors and losses keep their dtypes. None casts nothing.
        precision: The precision of float32 products on accelerators. `"highest"` is full float32;
            `"default"` is TF32 on a recent GPU and bfloat16 on a TPU; `"high"` is TF32 or three
            bfloat16 passes. None selects `"default"` on a GPU and `"highest"` elsewhere.
        backend: The platform whose tuned implementations are traced, regardless of the device that
            runs them. None selects the platform of JAX's default device.

    Raises:
        ValueError: If `layers`, `precision` or `backend` is unknown, or `chunk` is less than 1.
    """

    layers: Literal["auto", "rewritten", "native"] = "auto"
    low_rank: bool = True
    chunk: int | None = None
    remat: bool = False
    dtype: Any = None
    precision: backends.Precision | None = None
    backend: backends.Backend | None = None

    def __post_init__(self) -> None:
        choices_by_name = {
            "layers": ("auto", "rewritten", "native"),
            "precision": (*get_args(backends.Precision), None),
            "backend": (*backends.POLICIES, None),
        }
        for name, choices in choices_by_name.items():
            if (value := getattr(self, name)) not in choices:
                choice_list = ", ".join(filter(None, choices))
                raise ValueError(f"Unknown {name} {value!r}. Use one of: {choice_list}.")
        if self.chunk is not None and self.chunk < 1:
            raise ValueError(
                f"A chunk of {self.chunk} tasks is invalid. Set chunk to an integer >= 1, or to "
                "None for an automatic size."
            )

    def get_precision(self) -> backends.Precision:
        """Returns `precision`, or if that is None the default of JAX's default platform."""
        return self.precision or backends.get_policy(jax.default_backend()).precision

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Returns a context that applies `precision` and `backend` to everything traced in it."""
        precision = self.get_precision()
        with jax.default_matmul_precision(precision), backends.select_backend(self.backend):
            yield

    def cast(self, tree: PyTree) -> PyTree:
        """Casts real floating-point leaves to the network's computation dtype.

        Args:
            tree: A pytree of parameters or inputs.

        Returns:
            `tree` with those leaves in `dtype`, or unchanged if `dtype` is None.
        """
        if self.dtype is None:
            return tree
        return jax.tree.map(
            lambda x: x.astype(self.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
        )

    def get_replacements(self) -> Replacements:
        """Returns the interpreter's replacements by primitive name; none for `layers="native"`."""
        if self.layers == "native":
            return {}
        return {
            "conv_general_dilated": convolution.replace_convolution,
            "psum": first_layer.replace_sum,
            "reduce_sum": first_layer.replace_sum,
            "reduce_window_max": pooling.replace_max_pool,
        }


def accelerate(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Replaces the convolutions and max pooling of a forward pass with those that `build` uses.

    In a custom training loop, wrap any convolutional loss in it, on every platform. A learner from
    `build` does not need it.

    Args:
        function: A model or a loss, not its gradient. Its arguments must be pytrees of arrays.

    Returns:
        A function with the same arguments and, up to rounding, the same results and derivatives.
    """
    return lambda *args, **kwargs: rewrite_primitives(function, Execution().get_replacements())(
        *args, **kwargs
    )
