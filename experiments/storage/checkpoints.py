"""Saves `RunState`s through Orbax, restores them, and deletes the old ones.

Each checkpoint is self-contained: it holds the latest state and the three best meta-parameters.
Its directory is named by a sequence number, because one training step may be saved twice. Orbax's
`CheckpointManager` would also rotate out a user's directories such as `1_keep`, so it is not used.
"""

import contextlib
import errno
import functools
import json
import logging
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from experiments.storage import schema
from experiments.storage.run_state import RunState
from experiments.utils import file_io
from experiments.utils.file_io import AnyPath
from metacurv_jax.core.types import PyTree

log = logging.getLogger(__name__)

_RETAINED_CHECKPOINT_COUNT = 2

# Orbax renames a local checkpoint when it is complete, and adds a file to a remote one.
_TEMPORARY_NAME_PATTERN = r"[0-9]+\.orbax-checkpoint-tmp(-[0-9]+)?"
_COMMIT_FILE = "commit_success.txt"
_METADATA_FILE = "_CHECKPOINT_METADATA"
_ORBAX_ENTRIES = {_METADATA_FILE, _COMMIT_FILE, "manifest.ocdbt", schema.ARRAY_SUBDIRECTORY}


def save_checkpoint(checkpoint_directory: AnyPath, run_state: RunState) -> None:
    """Writes a checkpoint, and once it is complete deletes all others but the previous one.

    Args:
        checkpoint_directory: The parent of the numbered checkpoints. Created if missing. Entries
            that this function did not write are left alone.
        run_state: The state to save.

    Raises:
        OSError: If the write fails. All complete checkpoints then remain.
    """
    run_state = jax.device_get(run_state)
    leaves = schema.flatten_run_state(run_state.drop_best_leaves(run_state.find_redundant_leaves()))
    # Orbax rejects an empty array.
    arrays = {key: np.asarray(leaf) for key, leaf in leaves.items() if np.size(leaf)}
    arrays[schema.CHECKSUM_KEY] = np.array(_compute_checksum(arrays))
    checkpoint_directory = file_io.resolve_path(checkpoint_directory)
    paths, incomplete_paths = _list_checkpoints(checkpoint_directory)
    _delete_checkpoints(incomplete_paths)
    sequence_number = int(paths[0].name) + 1 if paths else 1
    while (checkpoint_directory / str(sequence_number)).exists():
        sequence_number += 1
    try:
        file_io.make_directory(checkpoint_directory)
        _write_arrays(checkpoint_directory / str(sequence_number), arrays)
    except Exception as error:  # TensorStore reports a full disk as a ValueError.
        with contextlib.suppress(OSError):
            _delete_checkpoints(_list_checkpoints(checkpoint_directory)[1])
        raise OSError(
            f"Cannot write a checkpoint in {checkpoint_directory}: {_describe_failure(error)}. The "
            "last good one is intact."
        ) from error
    _delete_checkpoints(paths[_RETAINED_CHECKPOINT_COUNT - 1 :])


def restore_checkpoint(
    checkpoint_directory: AnyPath, template: RunState, *, rename_corrupt: bool = False
) -> RunState | None:
    """Reads the latest checkpoint that is not corrupt, without importing Orbax.

    Args:
        checkpoint_directory: The parent of the numbered checkpoints.
        template: A state with the expected structure and shapes. Its leaves may be abstract.
        rename_corrupt: Whether to rename the corrupt checkpoints that were skipped, so that the
            next `save_checkpoint` does not retain one of them as the previous checkpoint.

    Returns:
        The state, with NumPy arrays and Python scalars as leaves, or None without any checkpoint.

    Raises:
        ValueError: If every checkpoint is corrupt, or the latest valid one lacks a leaf of
            `template`.
    """
    if latest := _read_latest_checkpoint(checkpoint_directory, rename_corrupt):
        return _unflatten_checkpoint(template, *latest)
    return None


def has_checkpoint(checkpoint_directory: AnyPath) -> bool:
    """Returns whether the parent of the numbered checkpoints holds a complete one."""
    return bool(_list_checkpoints(checkpoint_directory)[0])


def read_best_params(checkpoint_directory: AnyPath, phase: int = 0) -> dict[str, np.ndarray]:
    """Reads the best-validated θ, including its frozen leaves, without a template.

    Args:
        checkpoint_directory: The parent of the numbered checkpoints.
        phase: The index of the run's last phase, which it must have reached.

    Returns:
        The leaves that are not empty, with the keys of `schema.flatten_params`.

    Raises:
        ValueError: If every checkpoint is corrupt, or none has been validated.
    """
    arrays, _ = _read_latest_checkpoint(checkpoint_directory, rename_corrupt=False) or ({}, None)
    # The validation at step 0 is that of untrained parameters.
    if not arrays or arrays[schema.VALIDATED_KEY] < 1 or arrays[schema.PHASE_KEY] < phase:
        raise ValueError(
            f"{checkpoint_directory} has no validated checkpoint yet. Train that run for longer."
        )
    params = {}
    for key, latest_leaf in arrays.items():
        if (name := key.removeprefix(schema.LATEST_PARAMS_PREFIX)) != key:
            stack = arrays.get(schema.BEST_PARAMS_PREFIX + name)
            params[name] = latest_leaf if stack is None else stack[0]
    return params


def _read_latest_checkpoint(
    checkpoint_directory: AnyPath, rename_corrupt: bool
) -> tuple[dict[str, np.ndarray], AnyPath] | None:
    corrupt_paths = []
    for path in _list_checkpoints(checkpoint_directory)[0]:
        try:
            arrays = _read_arrays(schema.get_array_directory(file_io.resolve_path(path)))
        except Exception as error:  # Corruption raises many exception types.
            log.warning("The checkpoint %s is damaged (%s).", path, _describe_failure(error))
            corrupt_paths.append(path)
            continue
        if corrupt_paths:
            log.warning("Falling back to the previous checkpoint, %s.", path)
        if rename_corrupt:
            _rename_corrupt_checkpoints(corrupt_paths)
        return arrays, path
    if corrupt_paths:
        raise ValueError(
            f"Every checkpoint in {checkpoint_directory} is damaged. Move that directory elsewhere "
            "to restart from step 0."
        )
    return None


def _list_checkpoints(checkpoint_directory: AnyPath) -> tuple[list[AnyPath], list[AnyPath]]:
    """Returns the complete checkpoints, latest first, and the remains of interrupted saves."""
    complete_paths: list[AnyPath] = []
    incomplete_paths: list[AnyPath] = []
    for path in file_io.list_directory(checkpoint_directory):
        if re.fullmatch(_TEMPORARY_NAME_PATTERN, path.name):
            incomplete_paths.append(path)
        elif _is_checkpoint(path):
            is_complete = not file_io.is_remote(path) or (path / _COMMIT_FILE).exists()
            (complete_paths if is_complete else incomplete_paths).append(path)
    return sorted(complete_paths, key=lambda path: -int(path.name)), incomplete_paths


def _is_checkpoint(path: AnyPath) -> bool:
    """Returns false for a user's directory, including a checkpoint copied to another number."""
    if not re.fullmatch("[1-9][0-9]*", path.name) or not path.is_dir():
        return False
    try:
        metadata = json.loads((path / _METADATA_FILE).read_bytes())
        return metadata["custom_metadata"][schema.SEQUENCE_NUMBER_KEY] == int(path.name)
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # An older format, or damage.
        return any(entry.name in _ORBAX_ENTRIES for entry in file_io.list_directory(path))


def _delete_checkpoints(paths: list[AnyPath]) -> None:
    for path in paths:
        if file_io.is_remote(path):
            epath.Path(path).rmtree(missing_ok=True)
        else:
            shutil.rmtree(path, ignore_errors=True)


def _rename_corrupt_checkpoints(paths: list[AnyPath]) -> None:
    for path in paths:
        path.rename(path.parent / f"damaged-{path.name}-{time.time_ns()}")


def _describe_failure(error: Exception) -> str:
    """Returns the cause in a few words. TensorStore's messages include a long JSON spec."""
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS):
        if os.strerror(code) in str(error):
            return os.strerror(code)
    return f"{type(error).__name__}: {str(error)[:200]}"


def _read_arrays(path: AnyPath) -> dict[str, np.ndarray]:
    """Reads and verifies an OCDBT database with one Zarr 2 array per key.

    Orbax also reads it through TensorStore, but takes a second longer to import.
    """
    import tensorstore as ts  # Deferred, because a new run has no checkpoint to read.

    if file_io.is_remote(path):
        _, _, bucket, prefix = str(path).split("/", 3)
        base = {"driver": "gcs", "bucket": bucket, "path": f"{prefix}/"}
    else:
        base = {"driver": "file", "path": f"{path}/"}
    database = ts.KvStore.open({"driver": "ocdbt", "base": base}).result()
    entries = [entry.decode() for entry in database.list().result()]
    keys = [entry.removesuffix("/.zarray") for entry in entries if entry.endswith("/.zarray")]
    open_futures = {
        key: ts.open({"driver": "zarr"}, kvstore=database / f"{key}/", read=True) for key in keys
    }
    read_futures = {key: future.result().read() for key, future in open_futures.items()}
    arrays = {key: future.result() for key, future in read_futures.items()}
    if arrays.pop(schema.CHECKSUM_KEY) != _compute_checksum(arrays):
        raise ValueError(f"The arrays of {path} do not match the stored checksum.")
    return arrays


def _unflatten_checkpoint(
    template: RunState, arrays: dict[str, np.ndarray], path: AnyPath
) -> RunState:
    # Each leaf of this tree is its own key.
    structure = jax.tree.structure(template)
    keys = jax.tree.unflatten(structure, list(schema.flatten_run_state(template)))

    def get_leaf(key: str, expected: PyTree) -> PyTree:
        if not np.size(expected):
            return np.zeros(expected.shape, expected.dtype)
        if key not in arrays or arrays[key].shape != np.shape(expected):
            raise ValueError(
                f"{path} has no array {key} of shape {np.shape(expected)}. Use the model "
                "definition that the run was trained with."
            )
        return arrays[key].item() if np.isscalar(expected) else arrays[key]

    is_omitted = jax.tree.map(lambda key: key not in arrays, keys.best.meta)
    run_state = jax.tree.map(
        get_leaf, keys.drop_best_leaves(is_omitted), template.drop_best_leaves(is_omitted)
    ).fill_best_leaves()
    # Formats 1 and 2 stored three more copies of each frozen leaf.
    return run_state.drop_best_leaves(run_state.find_redundant_leaves()).fill_best_leaves()


def _compute_checksum(arrays: dict[str, np.ndarray]) -> int:
    checksums = [(key, zlib.crc32(arrays[key].tobytes())) for key in sorted(arrays)]
    return zlib.crc32(repr(checksums).encode())


def _write_arrays(path: AnyPath, arrays: dict[str, np.ndarray]) -> None:
    import orbax.checkpoint as ocp  # Deferred, so that its 1 s import follows the first step.

    _ignore_closed_loop_errors()
    # This process saves host arrays alone, without a barrier across processes.
    process_index = jax.process_index()
    single_process = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )
    array_handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=True, use_zarr3=False, multiprocessing_options=single_process
    )
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(schema.ARRAY_SUBDIRECTORY, ocp.args.PyTreeSave, array_handler)
    handler = ocp.CompositeCheckpointHandler(
        handler_registry=registry,
        composite_options=ocp.CompositeOptions(multiprocessing_options=single_process),
    )
    args = ocp.args.Composite(**{schema.ARRAY_SUBDIRECTORY: ocp.args.PyTreeSave(arrays)})
    metadata = {schema.SEQUENCE_NUMBER_KEY: int(path.name)}
    with (
        _silence_library_logs(),
        ocp.Checkpointer(handler, multiprocessing_options=single_process) as checkpointer,
    ):
        checkpointer.save(path, args=args, custom_metadata=metadata)


@contextlib.contextmanager
def _silence_library_logs() -> Iterator[None]:
    """Orbax logs a traceback for each array that it fails to write, and then raises the error."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@functools.cache
def _ignore_closed_loop_errors() -> None:
    """Each write that outlasts a failed save would print a traceback for Orbax's closed loop."""
    previous_hook = sys.unraisablehook

    def filter_error(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    sys.unraisablehook = filter_error
