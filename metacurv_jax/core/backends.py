"""The execution defaults of each platform. No other library module branches on the platform."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax

Backend = Literal["cpu", "gpu", "tpu"]
Precision = Literal["highest", "high", "default"]


class Policy(NamedTuple):
    """The execution defaults of one platform.

    Except for `precision`, the fields affect results only through the order of rounding.

    Attributes:
        convolution_form: The name of an implementation in `execution.ops.convolution_forms`.
        max_unrolled_steps: An inner loop of at most this many steps is unrolled. A longer one is
            a `scan`, whose compile time does not depend on its length.
        chunk_limit: Whether a chunk of tasks must fit in the CPU cache or in the device memory.
        block_bytes: The first layer's activation is computed and pooled in blocks of this many
            bytes, which stay in the cache. None computes it in one block.
        precision: The default precision of float32 matrix products and convolutions.
        is_launch_bound: Whether a kernel launch costs more than a pass over a small array. If so,
            gradients are packed into one vector and samplers use no sequential loop.
        step_loop: Where the loop over outer steps runs. A GPU would send the loop condition to the
            host and synchronize at each step, so the host enqueues the steps asynchronously.
        encoder_batch_size: The number of images that a frozen backbone encodes at a time.
        compiler_options: XLA options for the single-device training and evaluation programs.
    """

    convolution_form: str
    max_unrolled_steps: int
    chunk_limit: Literal["cache", "memory"]
    block_bytes: int | None
    precision: Precision
    is_launch_bound: bool
    step_loop: Literal["device", "host"]
    encoder_batch_size: int
    compiler_options: Mapping[str, Any]


POLICIES: dict[str, Policy] = {
    "cpu": Policy(
        convolution_form="cache_blocked",
        max_unrolled_steps=1,
        chunk_limit="cache",
        block_bytes=2**22,
        precision="highest",
        is_launch_bound=False,
        step_loop="device",
        encoder_batch_size=8,
        compiler_options={},
    ),
    "gpu": Policy(
        convolution_form="by_size",
        max_unrolled_steps=5,
        chunk_limit="memory",
        block_bytes=None,
        precision="default",
        is_launch_bound=True,
        step_loop="host",
        encoder_batch_size=128,
        compiler_options={},
    ),
    "tpu": Policy(
        convolution_form="grouped",
        max_unrolled_steps=5,
        chunk_limit="memory",
        block_bytes=None,
        precision="highest",  # The TPU default, bfloat16, has 8 times the error of TF32.
        is_launch_bound=True,
        step_loop="device",
        encoder_batch_size=128,
        compiler_options={},
    ),
}

# Part of JAX's tracing cache key, so a function that was traced for one policy is not reused for
# another.
_selected_backend = jax.make_user_context(None)


def select_backend(backend: Backend | None) -> contextlib.AbstractContextManager[Any]:
    """Selects the policy that tracing uses, regardless of the actual device.

    Args:
        backend: The platform whose policy to use, or None to keep the current selection.

    Returns:
        A context manager within which the selection applies.
    """
    return _selected_backend(backend or get_selected_backend())


def get_selected_backend() -> Backend | None:
    """Returns the backend of the innermost `select_backend` context, or None outside of one."""
    return _selected_backend.value


def get_policy(backend: str | None = None) -> Policy:
    """Returns the execution defaults of a platform.

    Args:
        backend: The platform name. Defaults to the selected backend, then to JAX's default backend.

    Returns:
        The entry of `POLICIES`. An unknown platform, such as that of a plug-in, gets the TPU
        policy, which delegates the most to XLA.
    """
    return POLICIES.get(backend or get_selected_backend() or jax.default_backend(), POLICIES["tpu"])
