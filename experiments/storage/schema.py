"""The stored names: files, the keys of `run.json`, and checkpoint keys.

Work directories outlive the code that wrote them, so the stored names never change. Each table
maps a Python name to its stored name: after renaming a Python field, edit only the table's key.
Any other change needs a new `FORMAT_VERSION` and a migration in this module. The runs in
`tests/stored` detect a change that has neither.

Format 2 moved a checkpoint's arrays, which `get_array_directory` resolves. Format 3 omits a
`best.meta` array whose entries all equal the `state.meta` array, and records the run's outputs as
`file_io` describes. `run_outputs` records those of an older run.
"""

from collections.abc import Iterator
from typing import Any, TypedDict

import jax

from experiments.storage.run_state import BestCheckpoints, RunState
from experiments.utils.file_io import AnyPath
from metacurv_jax import MetaParams, State
from metacurv_jax.adaptation.curvature import Factors
from metacurv_jax.core.types import PyTree
from metacurv_jax.training.optimizers import AverageState

FORMAT_VERSION = 3
FIRST_FORMAT_WITH_OUTPUT_RECORDS = 3

# The preprocessing of new runs. A change to what an existing file decodes to needs a new revision.
DATA_REVISION = 2

# Entries of a work directory.
RUN_FILE = "run.json"
CONFIG_FILE = "config.json"
RESULTS_FILE = "results.json"
METRICS_FILE = "metrics.jsonl"
TEST_EPISODES_FILE = "test_episodes.npz"
FEATURES_FILE = "features.npz"
LOCK_FILE = ".lock"
LEASE_DIRECTORY = ".leases"  # In place of `LOCK_FILE`, in a remote directory.
CHECKPOINT_DIRECTORY = "checkpoints"
EVENT_DIRECTORY = "events"

# The files that each program writes at the end of a run.
OUTPUT_FILES = {"main": (TEST_EPISODES_FILE, RESULTS_FILE), "pretrain": (FEATURES_FILE,)}

# Additional entries of a sweep trial's work directory.
TRIAL_ERROR_FILE = "error.txt"
TRIAL_LOCK_DIRECTORY = ".claim"

# The array that a checkpoint holds in addition to the leaves of a `RunState`.
CHECKSUM_KEY = "checksum"
# The keys that are read without a template.
PHASE_KEY = "phase"
VALIDATED_KEY = "validated"
BEST_PARAMS_PREFIX = "best.meta.params."
LATEST_PARAMS_PREFIX = "state.meta.params."
# The subdirectory of a checkpoint's arrays, where Orbax's `CheckpointManager` expects them.
ARRAY_SUBDIRECTORY = "default"
# The entry of a checkpoint's custom metadata that repeats the name of its directory.
SEQUENCE_NUMBER_KEY = "sequence_number"

_CHECKPOINT_FIELD_KEYS: dict[type, dict[str, str]] = {
    RunState: {
        "phase": "phase",
        "state": "state",
        "best": "best",
        "validated": "validated",
        "seconds": "seconds",
    },
    BestCheckpoints: {"meta": "meta", "steps": "steps", "scores": "scores"},
    State: {
        "step": "step",
        "meta": "meta",
        "optimizer": "optimizer",
        "skipped": "skipped",
        "skipped_in_a_row": "skipped_in_a_row",
    },
    MetaParams: {"params": "params", "rule": "rule"},
    AverageState: {"inner": "inner", "average": "average", "updates": "updates"},
    Factors: {"by_role": "by_role"},
}
# The stored key of each index of `make_optimizer`'s `optax.chain`. The clipping transformations at
# indices 0 and 1 have no state.
_OPTIMIZER_CHAIN_KEYS = {
    2: "2",  # by_part
    3: "3",  # scale_by_schedule
}
# The stored keys of that chain's state, without and with `train.average`.
_OPTIMIZER_CHAIN_PATHS = (("state", "optimizer"), ("state", "optimizer", "inner"))


class RunRecord(TypedDict):
    """The content of `run.json`.

    Attributes:
        format: The `FORMAT_VERSION` of the code that wrote the file.
        program: The command that owns the work directory: `"main"` or `"pretrain"`.
        environments: The library versions and devices of each distinct launch.
        data: The dataset's record. `inputs` is defined in `input_schema`, `fingerprint`
            identifies the examples of all splits, `seen` lists hexadecimal digests of a sample of
            the training and validation examples, and `classes` has each split's class names.
            With `model.init_from`, `ancestors` has such a record of each earlier run, with its
            `data.name` and `data.path` as `name` and `path`.
    """

    format: int
    program: str
    environments: list[dict[str, Any]]
    data: dict[str, Any]


def decode_run_record(stored: Any, workdir: AnyPath) -> RunRecord:
    """Converts a parsed `run.json` to the current format.

    Migrations of `run.json` belong here. Its keys are the same in all formats.

    Args:
        stored: The parsed file.
        workdir: The directory of the file, for error messages.

    Returns:
        The record, with the current format's keys.

    Raises:
        ValueError: If the file is not a run's record, or its format is newer than `FORMAT_VERSION`.
    """
    has_format = isinstance(stored, dict) and isinstance(stored.get("format"), int)
    if has_format and stored["format"] > FORMAT_VERSION:
        raise ValueError(
            f"{workdir} has the newer format {stored['format']}, and this version reads formats up "
            f"to {FORMAT_VERSION}. Upgrade metacurv-jax."
        )
    if not (
        has_format
        and isinstance(stored.get("program"), str)
        and isinstance(stored.get("environments"), list)
        and isinstance(stored.get("data"), dict)
        and "fingerprint" in stored["data"]
    ):
        raise ValueError(
            f"{workdir / RUN_FILE} is damaged, or another tool wrote it. Restore it from a backup, "
            "or use another --workdir."
        )
    return stored


def get_array_directory(checkpoint: AnyPath) -> AnyPath:
    """Locates the arrays of a checkpoint in any format.

    The checkpoint itself determines the result, because a resumed run of format 1 holds both kinds.

    Args:
        checkpoint: A numbered directory in `CHECKPOINT_DIRECTORY`.

    Returns:
        Its subdirectory `default` since format 2, or `checkpoint` in format 1.
    """
    subdirectory = checkpoint / ARRAY_SUBDIRECTORY
    return subdirectory if subdirectory.is_dir() else checkpoint


def flatten_run_state(run_state: RunState) -> dict[str, Any]:
    """Maps each checkpoint key, such as `state.meta.params.head.kernel`, to its leaf.

    A key joins the entries of a leaf's pytree path with dots. This project's fields and the indices
    of the optimizer chain go through the tables above. Dictionary keys (Flax's layer names, the
    labels of `by_part`, LEO's `codes` and `weights`, the letters of `Factors.by_role`) and the
    fields of Optax's states are stored as they are, and so are the attributes and indices of NNX
    and Equinox trees. Paths that would share a key, such as `a/b` and `a.b`, get a suffix.

    Args:
        run_state: A state whose leaves are arrays, Python scalars or `jax.ShapeDtypeStruct`s.

    Returns:
        The leaves by key, in the order of `jax.tree.leaves(run_state)`.

    Raises:
        KeyError: If a field of a class in `_CHECKPOINT_FIELD_KEYS` has no entry there.
    """
    return _flatten_tree(run_state)


def flatten_params(params: PyTree) -> dict[str, Any]:
    """Maps the end of each checkpoint key of θ, such as `head.kernel`, to its leaf, in order."""
    return _flatten_tree(params)


def _flatten_tree(tree: PyTree) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for keys, leaf in _iterate_leaves(tree, ()):
        key = ".".join(keys).replace("/", ".")  # TensorStore would treat it as a separator.
        while key in leaves:
            key += "_"
        leaves[key] = leaf
    return leaves


def _iterate_leaves(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Flattens one level at a time, because a path entry does not identify its parent's class."""
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
        if path:
            yield from _iterate_leaves(child, (*keys, _get_stored_key(node, keys, path[0])))
        else:
            yield keys, child


def _get_stored_key(parent: Any, parent_keys: tuple[str, ...], entry: Any) -> str:
    name = jax.tree_util.keystr((entry,), simple=True)
    if field_keys := _CHECKPOINT_FIELD_KEYS.get(type(parent)):
        if name not in field_keys:
            raise KeyError(
                f"{type(parent).__name__}.{name} has no stored key. Add it to "
                f"_CHECKPOINT_FIELD_KEYS in {__name__}; a renamed field keeps its stored key."
            )
        return field_keys[name]
    if parent_keys in _OPTIMIZER_CHAIN_PATHS and isinstance(entry, jax.tree_util.SequenceKey):
        return _OPTIMIZER_CHAIN_KEYS.get(entry.idx, name)
    return name
