"""MC2 in plain JAX, without this library: `vmap` over tasks, inside `jit`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from benchmarks.implementation import BaselineImplementation
from benchmarks.workloads import META_PREFIXES, TASK_ARRAY_NAMES, Arrays, Workload

enable_float64 = jax.enable_x64


def get_device_name() -> str:
    """Returns the model name of the device that runs this peer."""
    return jax.devices()[0].device_kind


def apply_network(workload: Workload, params: Arrays, x: jax.Array) -> jax.Array:
    """Runs the forward pass of a workload's MLP or Conv4.

    Args:
        workload: Determines the architecture.
        params: The parameters, under names such as `Conv_0/kernel`.
        x: Inputs of shape (batch, *input_shape).

    Returns:
        Outputs of shape (batch, ways).
    """
    for index in range(len(workload.hidden_widths)):
        x = jax.nn.relu(x @ params[f"Dense_{index}/kernel"] + params[f"Dense_{index}/bias"])
    if workload.is_convolutional:
        strides, layout = (1, 1) if workload.pooled else (2, 2), ("NHWC", "HWIO", "NHWC")
        for index in range(4):
            kernel, norm = params[f"Conv_{index}/kernel"], f"BatchNorm_{index}"
            x = jax.lax.conv_general_dilated(x, kernel, strides, [(1, 1)] * 2, None, None, layout)
            x = jax.nn.standardize(x, (0, 1, 2)) * params[f"{norm}/scale"] + params[f"{norm}/bias"]
            if workload.pooled:
                x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, *[(1, 2, 2, 1)] * 2, "VALID")
            x = jax.nn.relu(x)
        x = x.reshape(len(x), -1) if workload.pooled else x.mean((1, 2))
    return x @ params["head/kernel"] + params["head/bias"]


def precondition_gradient(gradient: jax.Array, meta: Arrays, name: str) -> jax.Array:
    """Applies the MC2 curvature to the gradient of one parameter.

    Args:
        gradient: Has shape (outputs,), (inputs, outputs) or (3, 3, inputs, outputs).
        meta: The meta-parameters.
        name: The name of the parameter's curvature in `meta`, such as `rule/head/kernel`.

    Returns:
        The preconditioned gradient, in the shape of `gradient`.
    """
    if gradient.ndim == 1:
        return gradient * meta[name]
    update = meta[f"{name}/i"] @ gradient @ meta[f"{name}/o"].T
    if gradient.ndim == 2:
        return update
    return (meta[f"{name}/f"] @ update.reshape(9, -1)).reshape(gradient.shape)


class PlainJaxPeer(BaselineImplementation):
    """One jitted outer step on fixed tasks.

    Args:
        workload: The workload to run.
        arrays: The initial parameters, the curvature and the tasks.
    """

    def __init__(self, workload: Workload, arrays: Arrays) -> None:
        arrays, optimizer = jax.device_put(arrays), optax.adam(1e-3, b1=0.875)
        self.meta = {name: x for name, x in arrays.items() if name.startswith(META_PREFIXES)}
        self.tasks = [arrays[name] for name in TASK_ARRAY_NAMES]
        self.optimizer_state = optimizer.init(self.meta)
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels
        loss_fn = optax.squared_error if workload.is_regression else cross_entropy

        def compute_loss(params: Arrays, inputs: jax.Array, targets: jax.Array) -> jax.Array:
            return loss_fn(apply_network(workload, params, inputs), targets).mean()

        def compute_query_loss(meta: Arrays, task: list[jax.Array]) -> jax.Array:
            params = {
                name.removeprefix("params/"): x for name, x in meta.items() if "params/" in name
            }
            for _ in range(workload.inner_steps):
                params = {
                    name: params[name]
                    - workload.inner_rate * precondition_gradient(gradient, meta, f"rule/{name}")
                    for name, gradient in jax.grad(compute_loss)(params, *task[:2]).items()
                }
            return compute_loss(params, *task[2:])

        def compute_outer_loss(meta: Arrays, tasks: list[jax.Array]) -> jax.Array:
            return jax.vmap(compute_query_loss, (None, 0))(meta, tasks).mean()

        @jax.jit
        def take_step(meta: Arrays, state: optax.OptState, tasks: list[jax.Array]) -> tuple:
            updates, state = optimizer.update(jax.grad(compute_outer_loss)(meta, tasks), state)
            return optax.apply_updates(meta, updates), state

        self.step_fn = take_step

    def compute_gradient(self) -> Arrays:
        """See `BaselineImplementation.compute_gradient`."""
        # With b1 = 7/8, Adam's first moment after one step is exactly 1/8 of the gradient.
        first_moment = self.step_fn(self.meta, self.optimizer_state, self.tasks)[1][0].mu
        return {name: 8 * x for name, x in jax.device_get(first_moment).items()}

    def run(self, steps: int) -> None:
        """See `BaselineImplementation.run`."""
        for _ in range(steps):
            self.meta, self.optimizer_state = self.step_fn(
                self.meta, self.optimizer_state, self.tasks
            )
        jax.block_until_ready(self.meta)


def list_factories(
    peer_name: str, workload: Workload
) -> list[Callable[[Workload, Arrays], BaselineImplementation]]:
    """Lists the configurations of this peer, as `torch_peers.list_factories` does.

    Args:
        peer_name: Unused.
        workload: Unused.

    Returns:
        The constructor of the only configuration.
    """
    return [PlainJaxPeer]
