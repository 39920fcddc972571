"""Chunks bound the memory use of a step."""

import jax
import jax.numpy as jnp

from metacurv_jax.core import backends, hardware
from metacurv_jax.execution import chunking
from tests.metacurv_jax.execution.helpers import trace_mlp_step


def test_memory_use_does_not_grow_with_task_count():
    def measure_temporary_bytes(task_count):
        compiled_step = trace_mlp_step("maml", task_count, chunk=2).lower().compile()
        return compiled_step.memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(64) < 1.1 * measure_temporary_bytes(4)


def test_accelerator_chunk_size_scales_with_device_memory(monkeypatch):
    tasks = jax.ShapeDtypeStruct((64, 512, 512), jnp.float32)

    def get_chunk_size(memory_bytes, elementwise_count=0):
        def apply_layer(x):
            shared_weights = jnp.ones((512, 512)) @ jnp.ones((512, 512))
            for _ in range(elementwise_count):
                x = jnp.sin(x)
            return x @ shared_weights

        monkeypatch.setattr(hardware, "get_device_memory", lambda: memory_bytes)
        with backends.select_backend("gpu"):
            return chunking.choose_chunk_size(apply_layer, tasks)

    assert [get_chunk_size(2**exponent) for exponent in (10, 26, 27, 36)] == [1, 8, 16, 64]
    assert get_chunk_size(2**26, elementwise_count=50) == 8


def test_map_in_chunks_keeps_empty_results():
    assert chunking.map_in_chunks(lambda row: row[:0], jnp.ones((5, 3)), 2).shape == (5, 0)
