"""Pytest configuration and fixtures for all tests."""

import os

# Compilation dominates the test time, and the programs are too small to benefit from optimization.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
os.environ["JAX_PLATFORMS"] = "cpu"
# TensorFlow's client of Cloud Storage would ignore the emulator.
os.environ["EPATH_USE_TF"] = "false"

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def float64():
    """Enables 64-bit dtypes for one test."""
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Redirects the user's cache directory to a temporary directory."""
    with pytest.MonkeyPatch.context() as patch:
        cache_directory = tmp_path_factory.mktemp("cache")
        patch.setenv("XDG_CACHE_HOME", str(cache_directory))
        patch.setattr("platformdirs.user_cache_path", lambda name: cache_directory / name)
        yield


def pytest_addoption(parser):
    parser.addoption("--slurm", action="store_true", help="Submit a test job to the local Slurm.")
