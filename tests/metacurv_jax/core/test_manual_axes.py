import pytest

from tests.helpers import run_python


@pytest.mark.slow
def test_shard_map_gives_the_results_of_one_device():
    run_python("-m", "tests.metacurv_jax.core.shard_map_checks", JAX_NUM_CPU_DEVICES="4")
