"""Writes, reads and checks the `run.json` and `config.json` of a work directory."""

import importlib.metadata
import logging
import platform
import re
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from experiments.configuration.loading import flatten_config, override_config, read_config
from experiments.storage import input_schema, schema
from experiments.storage.locks import WorkdirLockedError as WorkdirLockedError
from experiments.storage.locks import lock_workdir as lock_workdir
from experiments.storage.metrics_log import read_metrics
from experiments.storage.revised_recipes import find_released_values
from experiments.utils import file_io
from experiments.utils.file_io import AnyPath, read_json, write_json
from metacurv_jax import Execution

log = logging.getLogger(__name__)

# These keys change how or for how long a run computes, but not the function that it computes.
_MUTABLE_KEYS = {
    *("train.steps", "data.path", "data.cache", "data.stream"),
    *(f"execution.{key}" for key in ("layers", "low_rank", "chunk", "remat", "backend")),
    *("execution.cpu_devices", "train.writer", "train.writer_options"),
    *(
        "train.early_stopping",
        "eval.baselines",
        "model.backbone",
    ),  # The weights' digest is checked.
}
_INHERITED_KEYS = ("execution.precision", "data.revision")
_MANAGED_FILES = (
    schema.CONFIG_FILE,
    schema.METRICS_FILE,
    schema.CHECKPOINT_DIRECTORY,
    schema.EVENT_DIRECTORY,
)
_RECORDED_PACKAGES = ("metacurv-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def inherit_stored_values(workdir: AnyPath, config: ConfigDict) -> ConfigDict:
    """Fills in the unset keys whose default depends on the platform or on the release.

    A run of release 0.1.0 also keeps the values that its shipped variant had in that release.

    Args:
        workdir: A work directory, which need not exist.
        config: The config of this launch.

    Returns:
        A copy of `config` with the stored value of each such key that it leaves unset, or `config`
        itself if `workdir` holds no run.
    """
    if not all((workdir / name).exists() for name in (schema.RUN_FILE, schema.CONFIG_FILE)):
        return config
    stored_config, _ = read_run(workdir)
    unset_keys = [key for key in _INHERITED_KEYS if config[key] is None]
    if released_values := find_released_values(stored_config, config):
        description = ", ".join(f"{key}={value}" for key, value in released_values.items())
        log.info("The run in %s is from release 0.1.0, and keeps %s.", workdir, description)
    inherited_values = {key: stored_config[key] for key in unset_keys}
    return override_config(config, inherited_values | released_values)


def check_path(workdir: AnyPath) -> None:
    """Raises a `ValueError` for a path that Orbax or TensorStore would misread."""
    path = str(file_io.resolve_path(workdir))
    if "\\" in path:
        problem = "a backslash"
    elif re.search("[\ud800-\udfff]", path):  # Python decodes other bytes to surrogates.
        problem = "a name that is not UTF-8"
    elif file_io.is_remote(path) and (match := re.search(r"[#?*\[]", path)):
        problem = f"the character {match[0]}"
    elif str(epath.Path(path)) != path:  # For example, /s3/runs would become s3://runs.
        problem = "a first component that names an object store"
    else:
        return
    raise ValueError(
        f"--workdir={path.encode(errors='backslashreplace').decode()} has {problem} in its path, "
        "which checkpoints do not support. Rename the directory."
    )


def check_config(workdir: AnyPath, config: ConfigDict) -> dict[str, str]:
    """Checks that a run with `config` can start or resume in `workdir`.

    Args:
        workdir: A work directory, which need not exist.
        config: The config of this launch.

    Returns:
        A description of each permitted difference from the stored config, by config key.

    Raises:
        ValueError: If checkpoints do not support the path, the directory holds unrelated files
            with a run's names, an immutable key differs, or `train.steps` is less than the stored
            run has completed.
    """
    check_path(workdir)
    # Another process may be starting this run. It writes `run.json` first, so that is read last.
    existing_files = [name for name in _MANAGED_FILES if (workdir / name).exists()]
    if not (workdir / schema.RUN_FILE).exists():
        if existing_files:
            raise ValueError(
                f"--workdir={workdir} contains {existing_files[0]} but no {schema.RUN_FILE}, so it "
                "is not a work directory. Use an empty directory."
            )
        return {}
    if schema.CONFIG_FILE not in existing_files:  # `initialize_workdir` was interrupted.
        read_record(workdir)
        return {}
    changes = _describe_changes(read_run(workdir)[0], config)
    if conflicts := [change for key, change in changes.items() if key not in _MUTABLE_KEYS]:
        raise ValueError(
            f"--workdir={workdir} holds a run with a different config: {'; '.join(conflicts)}. "
            f"Resume it with --config={workdir / schema.CONFIG_FILE}, use another --workdir, or "
            "use experiments.evaluate to test with other eval keys."
        )
    if (results := read_results(workdir)) and (step := results["step"]) > config.train.steps:
        raise ValueError(
            f"The run in --workdir={workdir} has taken {step} steps, but train.steps is "
            f"{config.train.steps}. Set train.steps to at least {step}."
        )
    return changes


def initialize_workdir(
    workdir: AnyPath, program: str, config: ConfigDict, data_record: dict[str, Any]
) -> None:
    """Records the config, the dataset and this launch's environment. The caller holds the lock.

    Args:
        workdir: An existing directory, which is new or holds the run to resume.
        program: The command: `"main"` or `"pretrain"`.
        config: The config of this launch.
        data_record: The dataset's record; see `schema.RunRecord`.

    Raises:
        ValueError: If `check_config` fails, or the stored run has another program or dataset.
    """
    # The default precision depends on the platform, and the run may resume on a different one.
    precision = Execution(precision=config.execution.precision).get_precision()
    revision = config.data.revision or schema.DATA_REVISION
    config = override_config(config, {"execution.precision": precision, "data.revision": revision})
    changes = check_config(workdir, config)
    environments = []
    if (workdir / schema.RUN_FILE).exists():
        stored_record = read_record(workdir)
        _check_record(workdir, stored_record, program, data_record)
        environments = stored_record["environments"]
    if changes:
        log.warning("Resuming with changed config keys: %s.", "; ".join(changes.values()))
    if (environment := _describe_environment()) not in environments:
        environments.append(environment)
    record = schema.RunRecord(
        format=schema.FORMAT_VERSION, program=program, environments=environments, data=data_record
    )
    write_json(workdir / schema.RUN_FILE, record)
    write_json(workdir / schema.CONFIG_FILE, config.to_dict())


def read_run(workdir: AnyPath) -> tuple[ConfigDict, dict[str, Any]]:
    """Reads a stored run's config and dataset record.

    Args:
        workdir: The work directory.

    Returns:
        The config, with defaults for keys that are not stored, and the `data` entry of `run.json`.

    Raises:
        ValueError: If `read_record` fails, or `config.json` is invalid.
    """
    data_record = read_record(workdir)["data"]
    return read_config(workdir / schema.CONFIG_FILE), data_record


def read_record(workdir: AnyPath) -> schema.RunRecord:
    """Reads `run.json`.

    Args:
        workdir: The work directory.

    Returns:
        The record, in the current format.

    Raises:
        ValueError: If the file is missing, is not valid JSON, or has a newer format.
    """
    path = workdir / schema.RUN_FILE
    if not path.exists():
        raise ValueError(
            f"{workdir} holds no run: {path.name} is missing. Pass the --workdir of a training "
            "command."
        )
    return schema.decode_run_record(read_json(path), workdir)


def read_current_results(workdir: AnyPath) -> dict[str, Any] | None:
    """Reads `results.json` if it describes the run's present state.

    An extension that has started, but has not been tested, leaves the shorter run's file in place.

    Args:
        workdir: A work directory, which need not exist.

    Returns:
        The results, or None if they are missing or stale.

    Raises:
        ValueError: If `config.json` or `metrics.jsonl` is damaged.
    """
    results = read_results(workdir)
    if results is None or not (workdir / schema.CONFIG_FILE).exists():
        return None
    # A rejected launch may have restored the shorter `train.steps` after the run had passed it.
    steps = [record["step"] for record in read_metrics(workdir)[-1:]]
    if not results.get("stopped_early"):
        steps.append(read_config(workdir / schema.CONFIG_FILE).train.steps)
    return results if all(step == results["step"] for step in steps) else None


def predates_output_records(workdir: AnyPath) -> bool:
    """Returns whether `workdir` holds a run whose release wrote no `file_io` records."""
    return (workdir / schema.RUN_FILE).exists() and (
        read_record(workdir)["format"] < schema.FIRST_FORMAT_WITH_OUTPUT_RECORDS
    )


def list_run_paths(workdir: AnyPath) -> list[AnyPath]:
    """Returns the files and directories of a run, existing or not, as `inputs` of an output."""
    output_names = [name for names in schema.OUTPUT_FILES.values() for name in names]
    return [workdir / name for name in (schema.RUN_FILE, *_MANAGED_FILES, *output_names)]


def read_results(workdir: AnyPath) -> dict[str, Any] | None:
    """Returns `results.json`, current or stale, or None if it is missing or holds no results."""
    try:
        results = read_json(workdir / schema.RESULTS_FILE)
    except (FileNotFoundError, ValueError):
        return None
    is_valid = isinstance(results, dict) and isinstance(results.get("step"), int)
    return results if is_valid and "test" in results else None


def _describe_changes(stored_config: ConfigDict, config: ConfigDict) -> dict[str, str]:
    stored_values = flatten_config(stored_config)
    return {
        key: f"{key} was {stored_values[key]!r}, is {value!r}"
        for key, value in flatten_config(config).items()
        if stored_values[key] != value
    }


def _check_record(
    workdir: AnyPath, record: schema.RunRecord, program: str, data_record: dict[str, Any]
) -> None:
    if record["program"] != program:
        raise ValueError(
            f"--workdir={workdir} belongs to experiments.{record['program']}, not to "
            f"experiments.{program}. Use another --workdir."
        )
    stored_digest, digest = map(input_schema.get_backbone_digest, (record["data"], data_record))
    if stored_digest != digest:
        raise ValueError(
            f"The run in --workdir={workdir} was trained with a backbone whose weights have the "
            f"digest {stored_digest}, got {digest}. Restore them, or use another --workdir."
        )
    if record["data"]["fingerprint"] != data_record["fingerprint"]:
        raise ValueError(
            f"The data differs from the data that the run in --workdir={workdir} was trained on. "
            "Restore that data, or use another --workdir."
        )


def _describe_environment() -> dict[str, Any]:
    versions = {
        name: distribution.version
        for name in _RECORDED_PACKAGES
        for distribution in importlib.metadata.distributions(name=name)
    }
    devices = [device.device_kind for device in jax.devices()]
    return {"python": platform.python_version(), **versions, "devices": devices}
