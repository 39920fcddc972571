"""The test data of a run: its own test split, or the unseen classes of another dataset."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from experiments.builders.datasets.base import Dataset, format_class_names, get_min_class_size
from experiments.builders.datasets.loaders import load_dataset
from experiments.builders.episode_size import get_episode_size
from experiments.builders.image_encoder import get_encoder
from experiments.builders.input_spec import InputSpec
from metacurv_jax.data import Classes, copies
from metacurv_jax.data.readers.folders import to_class_key
from metacurv_jax.data.splits import Terms, get_terms

log = logging.getLogger(__name__)

_IMAGENET_SUBSETS = {"miniimagenet", "tieredimagenet"}
_WORDNET_ID = re.compile(r"n\d{8}")
_NUMERIC_NAME = re.compile(r"((train|val|test) )?\d+")


def load_recorded_dataset(config: ConfigDict, record: dict[str, Any]) -> Dataset:
    """Loads the dataset that a stored run was trained on.

    Args:
        config: The run's config.
        record: The run's `Dataset.make_record()`.

    Raises:
        ValueError: If the data has changed, which could move training classes to the test split.
    """
    if (input_spec := InputSpec.from_json(record["inputs"])).backbone:
        get_encoder(config.model.backbone, input_spec)  # It verifies the weights.
    dataset = load_dataset(config)
    if dataset.make_record()["fingerprint"] != record["fingerprint"]:
        raise ValueError(
            f"{config.data.path or config.data.name} is not the data that the run was trained on. "
            "Restore it, train in a new --workdir, or test on it with eval.data."
        )
    return dataset


def load_test_dataset(
    config: ConfigDict, record: dict[str, Any], training_dataset: Dataset | None = None
) -> Dataset:
    """Loads the dataset of `eval.data` if that is set, and otherwise the run's own.

    Args:
        config: The run's config.
        record: The run's `Dataset.make_record()`.
        training_dataset: The run's own dataset, if it is already loaded.

    Returns:
        A dataset whose test split has none of the run's training and validation classes,
        and no copied examples.

    Raises:
        ValueError: If the data has changed, does not fit the model, or overlaps with the run's
            in a way that cannot be determined.
    """
    if config.eval.data.name or config.eval.data.path:
        dataset = _load_cross_domain_dataset(config, record)
    else:
        dataset = training_dataset or load_recorded_dataset(config, record)
    return _drop_test_copies(config, dataset) if config.data.revision == 1 else dataset


def find_seen_test_classes(
    config: ConfigDict, dataset: Dataset, record: dict[str, Any]
) -> set[str]:
    """Finds the test classes that a run, or one that it started from, trained or validated on.

    A class is identified by its name, ignoring case, or by a copy of one of its examples.

    Args:
        config: Its `data.name` and `data.path` are those of `dataset`.
        dataset: The dataset whose test split to check.
        record: The run's `Dataset.make_record()`, with its `data.name` as `name`, and optionally
            its `data.path` as `path`, and a list of such records as `ancestors`.

    Returns:
        The names of those classes in `dataset`. Empty if either side generates its tasks.

    Raises:
        ValueError: If the datasets share classes that their names cannot identify.
    """
    if dataset.splits is None:
        return set()
    classes, terms = dataset.splits.test, get_terms(dataset.fixed_ways)
    return {
        name
        for run_record in (record, *record.get("ancestors", ()))
        for name in _find_seen_classes(config, classes, run_record, terms)
    }


def _find_seen_classes(
    config: ConfigDict, classes: Classes, record: dict[str, Any], terms: Terms
) -> set[str]:
    seen_names = {*record["classes"].get("train", ()), *record["classes"].get("val", ())}
    if {config.data.name, record["name"]} == _IMAGENET_SUBSETS:
        _check_wordnet_ids(seen_names | set(classes.rows))
    seen_keys = set(map(to_class_key, seen_names))
    shared_names = {name for name in classes.rows if to_class_key(name) in seen_keys}
    if _is_same_source(config, record):
        ambiguous_names = set()
    else:  # Numbering restarts in every dataset, so an equal number does not identify a class.
        ambiguous_names = set(filter(_NUMERIC_NAME.fullmatch, shared_names))
    seen_digests = {int(digest, 16) for digest in record["seen"]}
    copied_names = _find_copied_classes(classes, seen_digests) | {
        name  # An equal number and equal examples suffice together, even for discrete features.
        for name in ambiguous_names
        if seen_digests.issuperset(
            replace(classes, rows={name: classes.rows[name]}).get_sample_digests()
        )
    }
    if ambiguous_names := ambiguous_names - copied_names:
        log.warning(
            "Treating these test %s as unseen, although the run has the same numbers: %s",
            terms.groups,
            format_class_names(ambiguous_names),
        )
    return (shared_names - ambiguous_names) | copied_names


def _load_cross_domain_dataset(config: ConfigDict, record: dict[str, Any]) -> Dataset:
    training_spec = InputSpec.from_json(record["inputs"])
    test_config = config.copy_and_resolve_references()
    test_config.data.name = config.eval.data.name or config.data.name
    test_config.data.path = config.eval.data.path
    dataset = load_dataset(test_config, training_spec)
    test_spec = dataset.input_spec
    if (test_spec.kind, test_spec.shape) != (training_spec.kind, training_spec.shape):
        raise ValueError(
            f"The model takes {training_spec.kind} of shape {training_spec.shape}, but eval.data "
            f"has {test_spec.kind} of shape {test_spec.shape}. Choose a dataset that matches."
        )
    if dataset.splits is None:
        return dataset
    named_record = record | {"name": config.data.name, "path": config.data.path}
    if seen_names := find_seen_test_classes(test_config, dataset, named_record):
        log.warning(
            "Dropped %d test %s that the run has seen: %s",
            len(seen_names),
            get_terms(dataset.fixed_ways).groups,
            format_class_names(seen_names),
        )
    unseen_classes = dataset.splits.test.select(set(dataset.splits.test.rows) - seen_names)
    return dataset._replace(splits=dataset.splits._replace(test=unseen_classes))


def _drop_test_copies(config: ConfigDict, dataset: Dataset) -> Dataset:
    """Removes the copies that data of revision 1 keeps, if episodes are possible without them."""
    if dataset.splits is None or not len(copied_rows := copies.find_copies(dataset.splits.test)):
        return dataset
    classes = copies.remove_rows(dataset.splits.test, copied_rows)
    size = get_episode_size(config, "test")
    large_classes = classes.filter_by_min_size(
        get_min_class_size(size, dataset.allow_small_classes)
    )
    if len(large_classes.rows) < (dataset.fixed_ways or size.ways):
        log.warning(
            "The test score is inflated: %d test examples are exact copies of others, and without "
            "them too few remain for an episode. Lower eval.shots, or train a new run.",
            len(copied_rows),
        )
        return dataset
    log.warning(
        "Dropped %d test examples that are exact copies of others. The run was trained with "
        "copies (data.revision=1), so its validation scores and earlier test scores are inflated.",
        len(copied_rows),
    )
    return dataset._replace(splits=dataset.splits._replace(test=classes))


def _is_same_source(config: ConfigDict, record: dict[str, Any]) -> bool:
    if config.data.name != record["name"] or "path" not in record:
        return False
    paths = config.data.path, record["path"]
    return len({Path(path).expanduser().resolve() for path in paths}) == 1


def _check_wordnet_ids(class_names: set[str]) -> None:
    if invalid_names := sorted(name for name in class_names if not _WORDNET_ID.fullmatch(name)):
        raise ValueError(
            "miniImageNet and tieredImageNet share classes, which cannot be identified by names "
            f"such as {invalid_names[0]!r}. Provide both as class directories named by WordNet ID."
        )


def _find_copied_classes(classes: Classes, seen_digests: set[int]) -> set[str]:
    rows = classes.get_all_rows()
    is_seen = np.isin(classes.digests[rows], np.array(list(seen_digests), np.uint64))
    copied_rows = set(copies.select_identifiable_rows(classes, rows[is_seen]).tolist())
    return {name for name, rows in classes.rows.items() if copied_rows.intersection(rows.tolist())}
