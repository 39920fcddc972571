"""Few-shot reinforcement learning, with the inner loop, rules and outer step of the library."""

from metacurv_jax.rl.environments import FAMILIES, Family, Task, cartpole, navigation
from metacurv_jax.rl.learner import PolicyLearner, Settings, build
from metacurv_jax.rl.policies import Gaussian, Policy, policy_for

__all__ = [
    "FAMILIES",
    "Family",
    "Gaussian",
    "Policy",
    "PolicyLearner",
    "Settings",
    "Task",
    "build",
    "cartpole",
    "navigation",
    "policy_for",
]
