"""The valid values of config keys. docs/configuration.md lists the limits."""

import math
from typing import Any

from ml_collections import ConfigDict

_MAX_INTEGER = 2**31 - 1  # Counters and seeds are int32 on the device.
# The inclusive range of each size and count. Any other number must be finite and non-negative.
INTEGER_RANGES = {
    **dict.fromkeys(("data.ways", "train.ways", "eval.ways"), (1, 100_000)),
    "train.min_ways": (2, 100_000),
    **dict.fromkeys(
        ("data.shots", "train.shots", "train.min_shots", "eval.shots"), (1, 10_000_000)
    ),
    **dict.fromkeys(("data.queries", "train.queries"), (1, 10_000_000)),
    "data.size": (1, 4096),
    "data.revision": (1, 2),
    "model.width": (1, 32_768),
    "model.depth": (0, 1000),
    "model.lora_rank": (0, 4096),
    "model.lora_blocks": (1, 1000),
    **dict.fromkeys(("inner.steps", "eval.inner_steps"), (0, 100_000)),
    "shot.partner_steps": (1, 100_000),
    **dict.fromkeys(("train.tasks", "execution.chunk"), (1, 100_000)),
    # A confidence interval needs two episodes.
    **dict.fromkeys(("eval.episodes", "eval.val_episodes"), (2, 10_000_000)),
    "rl.epochs": (1, 1000),
    "execution.cpu_devices": (1, 1024),
    "eval.every": (1, _MAX_INTEGER),
}
# Much larger activations end the process with SIGFPE, not with an out-of-memory error.
MAX_ACTIVATION_SIZE = 2**31

_FRACTION_KEYS = ("model.dropout", "train.average")
_CHOICES = {
    "train.schedule": ("constant", "cosine", "linear"),
    "model.normalization": ("support", "transductive"),
    "model.initializer": ("glorot", "pytorch", "kaiming"),
    "execution.dtype": ("float32", "bfloat16"),
}


def validate_value(key: str, value: Any) -> None:
    """Raises ValueError if `value`, which has the type of the config key `key`, is invalid."""
    if key in _CHOICES and value is not None and value not in _CHOICES[key]:
        raise ValueError(f"{key} cannot be {value!r}. Use one of: {', '.join(_CHOICES[key])}.")
    if isinstance(value, int):
        low, high = INTEGER_RANGES.get(key, (0, _MAX_INTEGER))
        if not low <= value <= high:
            raise ValueError(f"{key} must be at least {low} and at most {high:,}, got {value}.")
    elif isinstance(value, float):
        bound = 1 if key in _FRACTION_KEYS else math.inf
        if not 0 <= value < bound:
            raise ValueError(f"{key} must be at least 0 and less than {bound}, got {value}.")


def validate_activation_size(config: ConfigDict) -> None:
    """Raises ValueError if one layer's outputs for one batch of `config` exceed the limit."""
    width = config.model.width or 1
    for key in ("data.shots", "data.queries", "train.shots", "train.queries", "eval.shots"):
        if (config[key] or 1) * width > MAX_ACTIVATION_SIZE:
            raise ValueError(
                f"{key} × model.width must be at most {MAX_ACTIVATION_SIZE:,}, got "
                f"{config[key]} × {width}. Lower one of them."
            )
