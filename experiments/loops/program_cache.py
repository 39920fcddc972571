"""Stores the lowered outer gradient on disk, so that a later launch need not trace it again.

JAX's compilation cache is keyed by the lowered program, so it saves neither tracing nor lowering,
which take several seconds for a convolutional network. Here the key is what tracing reads: the
config, the arguments' types, the source files, JAX's settings and the devices. A user's own model
or config file may read anything, so the caller must not use this cache for them.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import os
import sys
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import jax

import metacurv_jax as mc
from experiments.configuration.loading import SHIPPED_DIRECTORY
from experiments.utils import file_io
from experiments.utils.compilation_cache import ENTRY_SUFFIX
from metacurv_jax.core import hardware
from metacurv_jax.core.types import PyTree

_TRACED_PACKAGES = ("metacurv_jax", "experiments", "jax", "jaxlib", "flax", "optax", "dm_pix")
# A file that changed after this may differ from the code that this process imported.
_START_TIME = time.time() - 10

LearnerBuilder: TypeAlias = Callable[[PyTree], mc.Learner]


@dataclasses.dataclass(frozen=True, eq=False)
class _CachingLearner(mc.Learner):
    """A learner whose gradient is `compute_gradient`."""

    compute_gradient: Callable[..., PyTree]

    def gradient(self, *args: PyTree) -> PyTree:  # type: ignore[override]
        return self.compute_gradient(*args)


def cache_gradient(
    build_learner: LearnerBuilder, cache_key: str, directory: Path
) -> LearnerBuilder:
    """Wraps a builder of learners, so that the lowered program of their gradient is cached.

    Args:
        build_learner: `build_learner(hyperparameters)` returns a learner.
        cache_key: Must determine the learner and the sampler, apart from the hyperparameters and
            the values of arrays.
        directory: The directory of the compilation cache, whose size limit covers these entries.

    Returns:
        A replacement for `build_learner`, to pass to `mc.trainer`.
    """

    def compute_leaves(hyperparameters: PyTree, meta: mc.MetaParams, *args: PyTree) -> PyTree:
        # `jax.export` serializes only built-in containers. A frozen leaf's gradient is None.
        grads, metrics = build_learner(hyperparameters).gradient(meta, *args)
        structure: Any = jax.tree.structure(meta)
        return structure.flatten_up_to(grads), metrics

    def compute_gradient(hyperparameters: PyTree, meta: mc.MetaParams, *args: PyTree) -> PyTree:
        arguments = hyperparameters, meta, *args
        leaves, metrics = _call_cached(compute_leaves, arguments, cache_key, directory)
        return jax.tree.unflatten(jax.tree.structure(meta), leaves), metrics

    def build_caching_learner(hyperparameters: PyTree) -> mc.Learner:
        learner = build_learner(hyperparameters)
        fields = {field.name: getattr(learner, field.name) for field in dataclasses.fields(learner)}
        return _CachingLearner(
            **fields, compute_gradient=functools.partial(compute_gradient, hyperparameters)
        )

    return build_caching_learner


def _call_cached(
    function: Callable[..., PyTree], args: PyTree, cache_key: str, directory: Path
) -> PyTree:
    """Returns `function(*args)` from its exported program, which is stored on a cache miss."""
    leaves, structure = jax.tree.flatten(args)
    leaf_types = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        for aval in map(jax.typeof, leaves)
    ]
    sources = _list_source_versions()
    full_key = repr((cache_key, leaf_types, sources, _describe_runtime()))
    digest = hashlib.sha256(full_key.encode(errors="backslashreplace")).hexdigest()
    path = directory / f"gradient-{digest}{ENTRY_SUFFIX}"
    try:
        program = zlib.decompress(path.read_bytes())
        os.utime(path)
    except (OSError, zlib.error):  # The entry is missing, or fails its checksum.
        flat_function = jax.jit(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)))
        program = _export_program(flat_function, leaf_types)
        if max(change_time for _, _, change_time in sources) < _START_TIME:
            with contextlib.suppress(OSError):  # The directory may be read-only or full.
                directory.mkdir(parents=True, exist_ok=True)
                file_io.write_file(path, zlib.compress(program))
    return jax.export.deserialize(bytearray(program)).call(*leaves)


def _export_program(jitted_function: Any, argument_types: list[jax.ShapeDtypeStruct]) -> bytes:
    # A new thread is outside the enclosing pmap, so the program is that of a single device.
    with ThreadPoolExecutor(1) as pool:
        exported = pool.submit(jax.export.export(jitted_function), *argument_types).result()
    return bytes(exported.serialize())


def _list_source_versions() -> list[tuple[str, int, float]]:
    """Returns the path, size and change time of each file whose code tracing may run."""
    directories = [Path(importlib.import_module(name).__path__[0]) for name in _TRACED_PACKAGES]
    paths = {str(path) for root in (*directories, SHIPPED_DIRECTORY) for path in root.rglob("*.py")}
    # Any other imported file outside the Python installation may be the user's own code.
    modules = [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    imported_paths = filter(None, (vars(module).get("__file__") for module in modules))
    paths |= {path for path in imported_paths if not path.startswith((sys.prefix, sys.base_prefix))}
    statuses = {path: Path(path).stat() for path in sorted(paths) if Path(path).exists()}
    return [(path, status.st_size, status.st_ctime) for path, status in statuses.items()]


def _describe_runtime() -> tuple[Any, ...]:
    devices = [device.device_kind for device in jax.local_devices()]
    resources = hardware.count_usable_cores(), hardware.get_device_memory()  # They size the chunks.
    return sys.version, sorted(jax.config.values.items()), devices, resources
