"""The numbers of classes and examples in the episodes of each split."""

from typing import NamedTuple

from ml_collections import ConfigDict

_CONFIG_GROUPS = {"train": "train", "val": "data", "test": "eval"}


class EpisodeSize(NamedTuple):
    """The number of classes in an episode, and of support and query examples for each class."""

    ways: int
    shots: int
    queries: int

    @property
    def examples_per_class(self) -> int:
        """The number of distinct examples that a class must have."""
        return self.shots + self.queries


def get_episode_size(config: ConfigDict, split: str) -> EpisodeSize:
    """Returns the episode size of a split.

    Args:
        config: Its `data` keys apply unless `train` or `eval` overrides them.
        split: "train", "val" or "test".
    """
    defaults, overrides = config.data, config[_CONFIG_GROUPS[split]]
    return EpisodeSize(
        overrides.ways or defaults.ways,
        overrides.shots or defaults.shots,
        overrides.get("queries") or defaults.queries or defaults.shots,
    )


def get_config_group(config: ConfigDict, split: str) -> str:
    """Returns "train", "eval" or "data": the keys of `config` that size the episodes of `split`."""
    is_overridden = get_episode_size(config, split) != get_episode_size(config, "val")
    return _CONFIG_GROUPS[split] if is_overridden else "data"
