"""The steps that all loaders of files share: locating the files, and splitting the classes."""

from ml_collections import ConfigDict

from experiments.builders.datasets.base import drop_small_classes, get_min_class_size
from experiments.builders.episode_size import get_episode_size
from experiments.builders.input_spec import InputSpec
from metacurv_jax import data
from metacurv_jax.data.splits import SPLITS


def require_path(config: ConfigDict) -> str:
    if not config.data.path:
        raise ValueError(
            f"data.name={config.data.name} reads local files and downloads nothing. "
            "Set --config.data.path."
        )
    return config.data.path


def split_classes(
    config: ConfigDict,
    training_spec: InputSpec | None,
    classes: data.Classes,
    split_by_class: dict[str, str],
    ways: int | None = None,
    *,
    allow_small_classes: bool = False,
) -> data.Splits:
    """Drops copies and small classes, and assigns the remaining classes to splits.

    Args:
        config: Its `data.split_seed` assigns the classes that the files do not assign. With
            `data.revision=1`, copies are kept, because the run's fingerprint includes them.
        training_spec: As for `load_dataset`.
        classes: All classes of the files.
        split_by_class: The split of each class that the files assign.
        ways: As `Dataset.fixed_ways`.
        allow_small_classes: As `Dataset.allow_small_classes`.

    Raises:
        ValueError: If too few classes are large enough, or a class is a copy of another split's.
    """
    split_by_class = {} if config.data.resplit else split_by_class
    keep_copies = config.data.revision == 1
    # Copies must not count toward the size of a class.
    classes = classes if keep_copies else data.drop_copies(classes)
    if training_spec and not split_by_class:
        return data.Splits(classes, classes, classes)
    ways = ways or config.data.ways
    min_size = get_min_class_size(get_episode_size(config, "val"), allow_small_classes)
    source_name = config.data.path or config.data.name
    try:
        classes = drop_small_classes(classes, min_size, ways, source_name=source_name)
        return data.split_by_seed(
            classes, config.data.split_seed, ways, split_by_class, keep_copies=keep_copies
        )
    except ValueError as error:
        if not config.model.backbone or len(classes.rows) >= len(SPLITS) * ways:
            raise
        raise ValueError(
            f"{error} With few classes, skip training: python -m experiments.predict "
            f"--support={config.data.path} --query=DIR needs no run."
        ) from error
