"""The outer step of configs/navigation.py in PyTorch, as the peer of `benchmarks.reinforcement`.

    python -m benchmarks.torch_navigation REFERENCE_PATH INNER_RATE

Rollouts are batched over all tasks. The process checks its meta-gradient on the stored rollouts and
writes the relative error. For each line on standard input, it then writes the seconds per step.
"""

import sys
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.worker import check_gradient
from benchmarks.workloads import META_PREFIXES

TASK_COUNT, ROLLOUT_COUNT, HORIZON, EPOCH_COUNT = 20, 20, 100, 3
STEPS_PER_TIMING = 5
Tensors = dict[str, Tensor]
Gaussian = tuple[Tensor, Tensor]  # The mean and the log standard deviation.


class Rollouts(NamedTuple):
    """One task's rollouts, with one row for each time step of each rollout.

    Attributes:
        observations, actions: Have shape (rows, 2).
        mean, log_std: The distribution that the actions were sampled from. `mean` has shape
            (rows, 2), and `log_std` broadcasts to it.
        advantages: Has shape (rows,).
    """

    observations: Tensor
    actions: Tensor
    mean: Tensor
    log_std: Tensor
    advantages: Tensor


def _apply_policy(params: Tensors, x: Tensor) -> Gaussian:
    """Returns the action distribution for `x` (rows, 2). Both arguments may have a task axis."""
    for layer in ("Dense_0", "Dense_1", "head"):
        multiply_add = torch.baddbmm if x.ndim == 3 else torch.addmm
        x = multiply_add(params[f"{layer}/bias"].unsqueeze(-2), x, params[f"{layer}/kernel"])
        x = x if layer == "head" else x.relu()
    return x, params["log_std"].unsqueeze(-2)


def _compute_ratios(distribution: Gaussian, rollouts: Rollouts) -> Tensor:
    """Returns each action's probability under `distribution`, over its sampling probability."""
    new_nll, old_nll = (
        ((rollouts.actions - mean) / log_std.exp()) ** 2 / 2 + log_std
        for mean, log_std in (distribution, (rollouts.mean, rollouts.log_std))
    )
    return (old_nll - new_nll).sum(-1).exp()


def _get_policy_params(meta: Tensors) -> Tensors:
    return {name.removeprefix("params/"): x for name, x in meta.items() if "params/" in name}


def _adapt_params(
    meta: Tensors, inner_rate: float, support: Rollouts, create_graph: bool
) -> tuple[Tensors, Tensor]:
    """Returns the adapted parameters, and the KL divergence from the sampling policy."""
    params = _get_policy_params(meta)
    mean, log_std = distribution = _apply_policy(params, support.observations)
    loss = -(_compute_ratios(distribution, support) * support.advantages).mean()
    gradients = torch.autograd.grad(loss, list(params.values()), create_graph=create_graph)
    adapted_params = {}
    for (name, param), gradient in zip(params.items(), gradients, strict=True):
        if gradient.ndim == 1:
            update = gradient * meta[f"rule/{name}"]
        else:
            update = meta[f"rule/{name}/i"] @ gradient @ meta[f"rule/{name}/o"].T
        adapted_params[name] = param - inner_rate * update
    log_std_ratio = support.log_std - log_std
    squared_distance = ((support.mean - mean) / log_std.exp()) ** 2
    kl_divergence = (squared_distance + (2 * log_std_ratio).expm1()) / 2 - log_std_ratio
    return adapted_params, kl_divergence.sum(-1).mean()


def _compute_outer_loss(
    meta: Tensors, inner_rate: float, support: Rollouts, query: Rollouts
) -> Tensor:
    """Returns PPO's clipped loss after adaptation, plus the KL penalty before adaptation."""
    adapted_params, kl_divergence = _adapt_params(meta, inner_rate, support, create_graph=True)
    ratios = _compute_ratios(_apply_policy(adapted_params, query.observations), query)
    objective = torch.minimum(ratios * query.advantages, ratios.clip(0.7, 1.3) * query.advantages)
    return 5e-4 * kl_divergence - objective.mean()


@torch.no_grad()
def _collect_rollouts(params: Tensors, goals: Tensor) -> list[Rollouts]:
    """Returns each task's rollouts. `params` and `goals` have a leading task axis."""
    noise = torch.randn(HORIZON, TASK_COUNT, ROLLOUT_COUNT, 2)
    position, transitions = torch.zeros(TASK_COUNT, ROLLOUT_COUNT, 2), []
    for step_noise in noise:
        mean, log_std = _apply_policy(params, position)
        actions = mean + log_std.exp() * step_noise
        transitions.append((position, actions, mean))
        position = position + actions.clip(-0.1, 0.1)
    observations, actions, means = (torch.stack(x, 1) for x in zip(*transitions, strict=True))
    rewards = -(observations + actions.clip(-0.1, 0.1) - goals[:, None, None]).norm(dim=-1)
    advantages = _compute_advantages(observations, rewards)
    flattened = (x.flatten(1, 2) for x in (observations, actions, means))
    return [Rollouts(*fields) for fields in zip(*flattened, log_std, advantages, strict=True)]


def _compute_advantages(observations: Tensor, rewards: Tensor) -> Tensor:
    """Returns the discounted returns minus a ridge regression baseline, as (tasks, rows)."""
    times = torch.arange(HORIZON, dtype=torch.float32)
    returns = ((0.99 ** (times - times[:, None])).triu() @ rewards).reshape(TASK_COUNT, -1, 1)
    row_times = times.repeat_interleave(ROLLOUT_COUNT)[None, :, None].expand(TASK_COUNT, -1, 1)
    s, t, y = map(_standardize, (observations.flatten(1, 2), row_times, returns))
    x = _standardize(torch.cat([s, s**2, t, t**2, t**3], -1))
    gram_matrix = x.mT @ x + 1e-3 * x.shape[1] * torch.eye(x.shape[2])
    return _standardize(y - x @ torch.linalg.solve(gram_matrix, x.mT @ y))[..., 0]


def _standardize(x: Tensor) -> Tensor:
    return (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True, correction=0) + 1e-8).sqrt()


def _take_outer_step(meta: Tensors, inner_rate: float, optimizer: torch.optim.Optimizer) -> None:
    goals = torch.rand(TASK_COUNT, 2) - 0.5
    params = {name: x.expand(TASK_COUNT, *x.shape) for name, x in _get_policy_params(meta).items()}
    supports = _collect_rollouts(params, goals)
    adapted = [_adapt_params(meta, inner_rate, x, create_graph=False)[0] for x in supports]
    adapted_params = {name: torch.stack([x[name] for x in adapted]) for name in params}
    queries = _collect_rollouts(adapted_params, goals)
    for _ in range(EPOCH_COUNT):
        optimizer.zero_grad()
        for support, query in zip(supports, queries, strict=True):
            (_compute_outer_loss(meta, inner_rate, support, query) / TASK_COUNT).backward()
        optimizer.step()


def main(reference_path: str, inner_rate: float) -> None:
    """Checks the meta-gradient, and then serves timing requests until standard input is closed.

    Args:
        reference_path: The file of `reinforcement.write_reference`.
        inner_rate: The inner learning rate.

    Raises:
        SystemExit: If the gradient check fails.
    """
    arrays = dict(np.load(reference_path))
    names = [name for name in arrays if name.startswith(META_PREFIXES)]
    meta = {name: torch.tensor(arrays[name], requires_grad=True) for name in names}
    support, query = (
        Rollouts(*(torch.tensor(arrays[f"{set_name}/{index}"]) for index in range(5)))
        for set_name in ("support", "query")
    )
    _compute_outer_loss(meta, inner_rate, support, query).backward()
    actual = {name: x.grad.numpy() for name, x in meta.items()}
    error = check_gradient("PyTorch", actual, {name: arrays[f"gradient/{name}"] for name in names})
    meta = {name: x.detach().float().requires_grad_() for name, x in meta.items()}
    optimizer = torch.optim.Adam(meta.values(), fused=True)
    _take_outer_step(meta, inner_rate, optimizer)
    print(error, flush=True)
    for _ in sys.stdin:
        start_time = time.perf_counter()
        for _ in range(STEPS_PER_TIMING):
            _take_outer_step(meta, inner_rate, optimizer)
        print((time.perf_counter() - start_time) / STEPS_PER_TIMING, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
