"""Partitions of a dataset's classes into disjoint training, validation and test splits."""

import functools
import importlib.resources
import logging
import re
import tomllib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from metacurv_jax.data.classes import Classes
from metacurv_jax.data.copies import drop_copies, remove_rows, select_identifiable_rows

logger = logging.getLogger(__name__)


class Splits(NamedTuple):
    """The training, validation and test classes of a dataset."""

    train: Classes
    val: Classes
    test: Classes


SPLITS = Splits._fields

# Maps the split names that occur in file names, directory names and arrays to `SPLITS`.
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "base"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "novel"), "test"),
}


class Terms(NamedTuple):
    """The nouns for the parts of a dataset, in messages."""

    group: str
    groups: str
    examples: str


def get_terms(ways: int | None) -> Terms:
    """Returns the nouns for episodes of `ways` classes. With 1, each class is a table's task."""
    return Terms("task", "tasks", "rows") if ways == 1 else Terms("class", "classes", "examples")


def split_by_assignment(
    classes: Classes,
    split_by_class: Mapping[str, str],
    *,
    keep_copies: bool = False,
    ways: int | None = None,
) -> Splits:
    """Partitions classes according to an explicit assignment.

    Args:
        classes: The classes to partition. Those that are not in `split_by_class` are dropped.
        split_by_class: A mapping from class name to `"train"`, `"val"` or `"test"`.
        keep_copies: Whether to keep copied examples, which inflates scores. Otherwise a class
            keeps one of each set of copies, and a split loses the examples that a later one has.
        ways: The number of classes in an episode, which selects the nouns of messages.

    Returns:
        The three splits.

    Raises:
        ValueError: If more than half of a held-out class's examples are also in an earlier split.
    """

    classes = classes if keep_copies else drop_copies(classes)

    def select_split(split: str) -> Classes:
        return classes.select(name for name in split_by_class if split_by_class[name] == split)

    splits = Splits(*map(select_split, SPLITS))
    return splits if keep_copies else _remove_leaks(splits, get_terms(ways))


def split_by_seed(
    classes: Classes,
    seed: int = 0,
    ways: int = 5,
    assigned: Mapping[str, str] | None = None,
    *,
    keep_copies: bool = False,
) -> Splits:
    """Partitions classes at random, holding out 1/5 of them each for validation and testing.

    Args:
        classes: The classes to partition.
        seed: The seed of the permutation. The result depends only on it and the class names.
        ways: The minimum number of classes in the training split and in each sampled split.
        assigned: A predefined mapping from class name to `"train"`, `"val"` or `"test"`. Other
            classes default to training. A held-out split that it leaves empty is sampled from
            the training classes.
        keep_copies: Whether to keep copied examples, which inflates scores. Otherwise a class
            keeps one of each set of copies, and a split loses the examples that a later one has.

    Returns:
        The three splits.

    Raises:
        ValueError: If there are too few classes, a split of `assigned` has no class in `classes`,
            or more than half of a held-out class's examples are also in an earlier split.
    """
    assigned, terms = assigned or {}, get_terms(ways)
    split_by_class = {name: assigned.get(name, "train") for name in classes.rows}
    if empty_splits := set(assigned.values()) - set(split_by_class.values()):
        raise ValueError(
            f"No class of the predefined {min(empty_splits)} split has enough examples for an "
            "episode. Reduce shots and queries, or add examples."
        )
    # Sorting by name, not by digest, makes the split independent of the image size.
    candidates = sorted(name for name, split in split_by_class.items() if split == "train")
    missing_splits = [split for split in ("test", "val") if split not in split_by_class.values()]
    split_size = max(ways, len(candidates) // 5)
    held_out_count = len(missing_splits) * split_size
    if len(candidates) < held_out_count + ways:
        raise ValueError(
            f"The dataset has {len(candidates)} usable {terms.groups} to split, but needs "
            f"{(len(missing_splits) + 1) * ways}: the train, val and test splits are disjoint, and "
            f"each needs {ways}. Add {terms.groups}, or reduce {'ways, ' * (ways > 1)}shots or "
            "queries."
        )
    # RandomState's stream is frozen, so a seed gives the same split in every NumPy version.
    permutation = np.random.RandomState(seed).permutation(len(candidates))
    held_out_indices = permutation[:held_out_count].reshape(-1, split_size)
    for split, indices in zip(missing_splits, held_out_indices, strict=True):
        split_by_class |= {candidates[index]: split for index in indices}
    return split_by_assignment(classes, split_by_class, keep_copies=keep_copies, ways=ways)


def get_published_split(benchmark: str, class_name: str) -> str | None:
    """Looks up the split of a benchmark's class.

    Args:
        benchmark: `"cub"`, or the name of a table in `splits.toml`.
        class_name: The class name, in any case and with any punctuation.

    Returns:
        `"train"`, `"val"` or `"test"`, or None if the benchmark has no such class.
    """
    if benchmark == "cub":
        number_match = re.match(r"(\d{3})\.", class_name)
        return get_split_by_index(int(number_match[1]) - 1) if number_match else None
    split_by_class = _load_published_splits(benchmark)
    alphabet_split = split_by_class.get(_normalize_class_name(class_name.partition("/")[0]))
    return split_by_class.get(_normalize_class_name(class_name), alphabet_split)


def get_split_by_index(class_index: int) -> str:
    """Applies the split rule of CUB (Chen et al., 2019) and Cars (Tseng et al., 2020).

    Args:
        class_index: The zero-based index of the class in the dataset's numbering.

    Returns:
        `"train"`, `"val"` or `"test"`.
    """
    return ("train", "val", "train", "test")[class_index % 4]


def _remove_leaks(splits: Splits, terms: Terms) -> Splits:
    """Drops shared examples from the earlier split, so that a published test split stays whole."""
    for earlier_split, later_split in (("train", "val"), ("train", "test"), ("val", "test")):
        earlier, later = getattr(splits, earlier_split), getattr(splits, later_split)
        rows = earlier.get_all_rows()
        is_shared = np.isin(earlier.digests[rows], later.digests[later.get_all_rows()])
        leaked_rows = select_identifiable_rows(earlier, rows[is_shared])
        if not len(leaked_rows):
            continue
        leaked_digests = set(earlier.digests[leaked_rows].tolist())
        for name, class_rows in later.rows.items():
            class_digests = set(later.digests[class_rows].tolist())
            leaked_count = len(class_digests & leaked_digests)
            if 2 * leaked_count > len(class_digests):
                raise ValueError(
                    f"{leaked_count} of {len(class_digests)} distinct {terms.examples} of the "
                    f"{later_split} {terms.group} {name!r} are also in {earlier_split}, which "
                    f"would invalidate its score. Remove the duplicate {terms.group}."
                )
        logger.warning(
            "Dropped %d %s from the %s split, because the %s split has exact copies of them.",
            *(len(leaked_rows), terms.examples, earlier_split, later_split),
        )
        splits = splits._replace(**{earlier_split: remove_rows(earlier, leaked_rows)})
    return splits


@functools.cache
def _load_published_splits(benchmark: str) -> dict[str, str]:
    text = importlib.resources.files(__package__).joinpath("splits.toml").read_text("utf-8")
    names_by_split = tomllib.loads(text)[benchmark]
    return {
        _normalize_class_name(name): split
        for split in SPLITS
        for name in names_by_split[split].split(",")
    }


def _normalize_class_name(name: str) -> str:
    """Removes case and punctuation, which differ between distributions of a dataset."""
    return re.sub("[^a-z0-9]", "", name.lower())
