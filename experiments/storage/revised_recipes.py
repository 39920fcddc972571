"""Lets a run of release 0.1.0 resume with its original command after its variant has changed."""

from typing import Any

from ml_collections import ConfigDict

# Each row has a key, its present value in a shipped variant, and its value there in the release.
_REVISED_VALUES = (
    ("model.initializer", "pytorch", None),
    ("model.initializer", "kaiming", None),
    ("data.crop_cars", True, False),
)
_REVISED_LEO_SHOT_VALUES = (("shot.partner_scale", 0.1, None), ("shot.weight", 1e-9, 0.1))


def find_released_values(stored_config: ConfigDict, config: ConfigDict) -> dict[str, Any]:
    """Finds the differences from a stored run that are due to a change of a shipped variant.

    Args:
        stored_config: The config of the stored run.
        config: The config of this launch.

    Returns:
        The stored value of each such key. It is empty unless the run is from release 0.1.0.
    """
    if stored_config.data.revision != 1:
        return {}
    is_leo_shot = config.shot.partner_scale is not None
    revised_values = (*_REVISED_VALUES, *(_REVISED_LEO_SHOT_VALUES if is_leo_shot else ()))
    return {
        key: released_value
        for key, present_value, released_value in revised_values
        if (config[key], stored_config[key]) == (present_value, released_value)
    }
