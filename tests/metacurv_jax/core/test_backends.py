import jax

from metacurv_jax.core.backends import POLICIES, get_policy, select_backend


def test_selection_applies_only_within_context_and_none_keeps_it():
    with select_backend("gpu"), select_backend(None):
        assert get_policy() == POLICIES["gpu"]
    assert get_policy() == POLICIES["cpu"]


def test_unknown_platform_uses_tpu_policy():
    assert get_policy("metal") == POLICIES["tpu"]


def test_jitted_function_is_retraced_for_another_backend():
    get_step_limit = jax.jit(lambda: get_policy().max_unrolled_steps)
    assert get_step_limit() == 1
    with select_backend("gpu"):
        assert get_step_limit() == 5
