"""A loaded dataset: its disjoint splits, and their samplers."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.builders.episode_size import EpisodeSize, get_config_group, get_episode_size
from experiments.builders.input_spec import InputSpec
from metacurv_jax import data
from metacurv_jax.core.types import Sampler
from metacurv_jax.data.splits import get_terms

log = logging.getLogger(__name__)

_MAX_LISTED_NAMES = 20
_MIN_SMALL_CLASS_SIZE = 2  # One support example and one query.


class Dataset(NamedTuple):
    """Stored examples in three splits, or a generator of tasks.

    Attributes:
        input_spec: The kind, shape and preprocessing of the examples.
        splits: The classes of each split. None if tasks are generated.
        make_generator: `make_generator(split, size)` returns a split's sampler of generated tasks,
            such as sinusoids or environments.
        rotate: Whether each class of an episode is rotated by a random multiple of 90 degrees.
        fixed_ways: Overrides the config's ways. A table has 1, because its classes are its tasks.
        target_count: The number of last columns of an example that are regression targets.
        allow_small_classes: Whether classes with fewer examples than an episode takes, but at
            least 2, are sampled too. The episodes are then masked.
        images: With a backbone, the image of each example.
        features: With a backbone, the frozen features of each example. They are the examples
            themselves, unless the last blocks have adapters.
    """

    input_spec: InputSpec
    splits: data.Splits | None = None
    make_generator: Callable[[str, EpisodeSize], Sampler] | None = None
    rotate: bool = False
    fixed_ways: int | None = None
    target_count: int = 0
    allow_small_classes: bool = False
    images: np.ndarray | None = None
    features: np.ndarray | None = None

    def with_examples(self, examples: np.ndarray | None) -> "Dataset":
        """Returns a dataset whose episodes take the same rows from `examples`, if there are any."""
        if examples is None or self.splits is None:
            return self
        return self._replace(splits=replace_examples(self.splits, examples))

    def make_record(self) -> dict[str, Any]:
        """Builds the description of the data that run.json stores.

        Returns:
            `inputs`, the input spec; `fingerprint`, a hash of the splits; `seen`, digests of a few
            examples of each training and validation class; `classes`, the names in each split.
        """
        splits = self.splits._asdict() if self.splits else {}
        seen_splits = [classes for split, classes in splits.items() if split != "test"]
        return {
            "inputs": self.input_spec.to_json(),
            "fingerprint": "-".join(classes.compute_fingerprint() for classes in splits.values()),
            "seen": [
                f"{digest:x}" for classes in seen_splits for digest in classes.get_sample_digests()
            ],
            "classes": {split: sorted(classes.rows) for split, classes in splits.items()},
        }

    def make_sampler(self, config: ConfigDict, split: str, *, relabel: bool = True) -> Sampler:
        """Builds the sampler of a split's episodes. Only training episodes are augmented.

        Args:
            config: The source of the episode size and the augmentations.
            split: "train", "val" or "test".
            relabel: Whether labels count from 0 in each episode. Otherwise a label is the index
                of the class in its split.

        Raises:
            ValueError: If the split is too small for an episode, cannot be augmented, or cannot
                vary its episodes' size.
        """
        size, augment_fn = get_episode_size(config, split), None
        if split == "train" and config.data.augment:
            self.require_images("data.augment")
            augment_fn = data.augmentation(*config.data.augment)
        if self.make_generator:
            return self.make_generator(split, size)
        # Scores are always measured at a fixed episode size.
        min_ways = config.train.min_ways if split == "train" else None
        min_shots = config.train.min_shots if split == "train" else None
        if min_ways and self.fixed_ways:
            raise ValueError(
                f"train.min_ways={min_ways} has no effect, because an episode of "
                f"data.name={config.data.name} is always one task. Remove it."
            )
        if (min_ways or min_shots) and not relabel:
            raise ValueError(
                "train.min_ways and train.min_shots vary the size of episodes, but pretraining "
                "uses plain batches. Remove them."
            )
        size = size._replace(ways=self.fixed_ways or size.ways)
        classes = drop_small_classes(
            self.get_classes(config, split),
            get_min_class_size(size, self.allow_small_classes),
            size.ways,
            source_name=f"The {split} split",
            config_group=get_config_group(config, split),
        )
        return data.episodes(
            classes,
            *size,
            rotate=self.rotate,
            augment=augment_fn,
            targets=self.target_count,
            relabel=relabel,
            stream=config.data.stream,
            min_ways=min_ways,
            min_shots=min_shots,
            allow_small_classes=self.allow_small_classes,
        )

    def sample_named_episode(self, config: ConfigDict, key: jax.Array) -> tuple[mc.Task, list[str]]:
        """Returns the validation episode of `config` for `key`, and its class names by label."""
        size = get_episode_size(config, "val")
        min_size = get_min_class_size(size, self.allow_small_classes)
        classes = self.get_classes(config, "val").filter_by_min_size(min_size)
        class_indices = self.make_sampler(config, "val", relabel=False)(key).support.targets
        class_names = list(classes.rows)
        episode_names = [class_names[index] for index in class_indices[:: size.shots]]
        return self.make_sampler(config, "val")(key), episode_names

    def require_images(self, config_key: str) -> None:
        """Raises ValueError, naming the augmentation setting `config_key`, for non-image data."""
        if not self.input_spec.has_images:
            raise ValueError(
                f"The augmentations of {config_key} need images, but the kind of data is "
                f"{self.input_spec.kind!r}. Remove {config_key}."
            )

    def get_classes(self, config: ConfigDict, split: str) -> data.Classes:
        """Returns the classes of `split`, which for training may include the validation ones."""
        assert self.splits
        classes = getattr(self.splits, split)
        if split == "train" and config.data.train_on_val:
            return dataclasses.replace(classes, rows=classes.rows | self.splits.val.rows)
        return classes


def replace_examples(splits: data.Splits, examples: np.ndarray) -> data.Splits:
    """Returns `splits` with `examples`, which has one row for each of their current examples."""
    return data.Splits(*(dataclasses.replace(classes, examples=examples) for classes in splits))


def get_min_class_size(size: EpisodeSize, allow_small_classes: bool) -> int:
    """Returns the number of examples that a class needs to occur in episodes of `size`."""
    return _MIN_SMALL_CLASS_SIZE if allow_small_classes else size.examples_per_class


def drop_small_classes(
    classes: data.Classes, min_size: int, ways: int, *, source_name: str, config_group: str = "data"
) -> data.Classes:
    """Returns the classes that are large enough for an episode, and logs the others.

    Args:
        classes: The classes to filter.
        min_size: The number of examples that a class needs.
        ways: The number of classes in an episode. With 1, messages refer to tasks and rows.
        source_name: The split or the file that `classes` comes from, for error messages.
        config_group: The group of config keys that sets the episode size, for error messages.

    Raises:
        ValueError: If fewer than `ways` classes remain.
    """
    terms = get_terms(ways)
    if len(classes.rows) < ways:
        remedy = f"Lower {config_group}.ways." if classes.rows else f"Add {terms.groups}."
        raise ValueError(
            f"{source_name} has {len(classes.rows)} {terms.groups}, but an episode needs {ways}. "
            f"{remedy}"
        )
    large_classes = classes.filter_by_min_size(min_size)
    if len(large_classes.rows) < ways:
        max_feasible_size = sorted(map(len, classes.rows.values()))[-ways]
        remedy = f"Lower {config_group}.shots and the queries to {max_feasible_size} in total."
        if max_feasible_size < _MIN_SMALL_CLASS_SIZE:
            remedy = f"Add {terms.examples}, or check what assigns them to {terms.groups}."
        raise ValueError(
            f"{source_name} has too few {terms.groups} with the {min_size} {terms.examples} that "
            f"an episode needs. {remedy}"
        )
    if dropped_names := set(classes.rows) - set(large_classes.rows):
        log.warning(
            "Dropped %d %s with fewer than %d %s: %s",
            *(len(dropped_names), terms.groups, min_size, terms.examples),
            format_class_names(dropped_names),
        )
    return large_classes


def format_class_names(names: Collection[str]) -> str:
    """Returns the sorted `names` as a comma-separated list, truncated if it is long."""
    ellipsis = ", …" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(sorted(names)[:_MAX_LISTED_NAMES]) + ellipsis
