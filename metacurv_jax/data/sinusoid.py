"""The sinusoid regression tasks of MAML (Finn et al., 2017)."""

import jax
import jax.numpy as jnp
from flax import struct

from metacurv_jax.core.types import Batch, Task


class Sinusoids(struct.PyTreeNode):
    """A sampler of y = A·sin(x − φ), with uniform A in [0.1, 5], φ in [0, π] and x in [−5, 5].

    Attributes:
        shots: The number of support examples.
        queries: The number of query examples.
    """

    shots: int = struct.field(pytree_node=False, default=10)
    queries: int = struct.field(pytree_node=False, default=10)

    def __call__(self, key: jax.Array) -> Task:
        """Samples one task.

        Args:
            key: The task's PRNG key.

        Returns:
            A task whose inputs and targets have shape `(shots, 1)` in the support set and
            `(queries, 1)` in the query set.
        """
        uniform_samples = jax.random.uniform(key, (2 + self.shots + self.queries,))
        amplitude = 0.1 + 4.9 * uniform_samples[0]
        phase = jnp.pi * uniform_samples[1]
        x = 10 * uniform_samples[2:, None] - 5
        y = amplitude * jnp.sin(x - phase)
        shots = self.shots
        return Task(Batch(x[:shots], y[:shots]), Batch(x[shots:], y[shots:]))
