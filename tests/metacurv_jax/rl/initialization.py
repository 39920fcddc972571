"""The initial state of a policy learner."""

import jax

from tests.helpers import KEY


def init_state(learner):
    return jax.jit(lambda: learner.init(KEY, learner.family(KEY)))()
