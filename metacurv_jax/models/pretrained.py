"""Reads DINOv2 and ViT checkpoints in the Hugging Face format, without PyTorch."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from metacurv_jax.models import vit
from metacurv_jax.models.backbone import Backbone

_ATTENTION_NAMES = {
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "output": "attention.output.dense",
}
# The checkpoint's name of each layer of `vit.Block`, by `model_type`.
_LAYER_NAMES = {
    "dinov2": _ATTENTION_NAMES
    | {"attention_norm": "norm1", "mlp_norm": "norm2"}
    | {"mlp_input": "mlp.fc1", "mlp_output": "mlp.fc2"},
    "vit": _ATTENTION_NAMES
    | {"attention_norm": "layernorm_before", "mlp_norm": "layernorm_after"}
    | {"mlp_input": "intermediate.dense", "mlp_output": "output.dense"},
}
_GATED_LAYER_NAMES = {"mlp_input": "mlp.weights_in", "mlp_output": "mlp.weights_out"}
_LAYER_SCALE_NAMES = {"output": "layer_scale1.lambda1", "mlp_output": "layer_scale2.lambda1"}
_CUBIC_COEFFICIENT = -0.75  # PyTorch's. `jax.image.resize` uses -0.5.


class BackboneFiles(NamedTuple):
    """The local files of a checkpoint.

    Attributes:
        config: `config.json`, the architecture.
        preprocessor: `preprocessor_config.json`, the normalization of pixels.
        weights: `model.safetensors`.
    """

    config: Path
    preprocessor: Path
    weights: Path

    def compute_digest(self) -> str:
        """Returns the hexadecimal SHA-256 hash of the three files' concatenation."""
        digest = hashlib.sha256()
        for path in self:
            with path.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
        return digest.hexdigest()


_FILE_NAMES = "config.json", "preprocessor_config.json", "model.safetensors"


def find_backbone(name: str | Path) -> BackboneFiles:
    """Locates a checkpoint, and downloads it unless it is in Hugging Face's cache.

    Args:
        name: A local directory, or a name on the Hugging Face Hub such as `facebook/dinov2-small`.

    Raises:
        OSError: If a file is missing or cannot be downloaded.
    """
    if (directory := Path(name).expanduser()).is_dir():
        files = BackboneFiles(*(directory / file_name for file_name in _FILE_NAMES))
        if missing_names := [path.name for path in files if not path.is_file()]:
            raise FileNotFoundError(f"The backbone {directory} has no {', '.join(missing_names)}.")
        return files
    import huggingface_hub as hub  # It is slow to import.

    def fetch_file(file_name: str) -> Path:
        # A cached file is used without asking for a newer one, which would not match stored runs.
        cached_path = hub.try_to_load_from_cache(str(name), file_name)
        if isinstance(cached_path, str):
            return Path(cached_path)
        return Path(hub.hf_hub_download(str(name), file_name))

    try:
        return BackboneFiles(*map(fetch_file, _FILE_NAMES))
    except (OSError, ValueError) as error:
        raise OSError(
            f"The backbone {name} is not a directory, and cannot be downloaded from the Hugging "
            f"Face Hub ({type(error).__name__})."
        ) from error


def load_backbone(name: str | Path, size: int = 224) -> Backbone:
    """Loads a pretrained DINOv2 or ViT.

    Args:
        name: A local directory, or a name on the Hugging Face Hub such as `facebook/dinov2-small`,
            which is downloaded unless it is in Hugging Face's cache.
        size: The height and width of the images, a multiple of the model's patch size. The
            position embeddings are interpolated as `transformers` does.

    Returns:
        The encoder, with float32 NumPy weights.

    Raises:
        OSError: If a file is missing or cannot be downloaded.
        ValueError: If the checkpoint is damaged or has another architecture, or `size` is invalid.
    """
    import safetensors.numpy

    files = find_backbone(name)
    try:
        config, preprocessor = (json.loads(path.read_bytes()) for path in files[:2])
        _check_config(config, size)
        weights = {
            # A checkpoint with a classifier has the encoder under the name of its model type.
            key.removeprefix(f"{config['model_type']}."): np.asarray(value, np.float32)
            for key, value in safetensors.numpy.load_file(files.weights).items()
        }
        return _make_backbone(config, preprocessor, weights, size)
    except KeyError as error:
        raise ValueError(f"The backbone {name} has no entry {error}.") from error
    except (ValueError, safetensors.SafetensorError) as error:
        raise ValueError(f"Cannot load the backbone {name}: {error}") from error


def _check_config(config: dict[str, Any], size: int) -> None:
    supported_values = {"model_type": tuple(_LAYER_NAMES), "hidden_act": ("gelu",)}
    for key, values in (supported_values | {"num_channels": (3,)}).items():
        if config[key] not in values:
            raise ValueError(f"its {key} is {config[key]!r}, and must be one of {values}.")
    if size < 1 or size % config["patch_size"]:
        raise ValueError(
            f"the image size must be a multiple of its patch size, {config['patch_size']}, "
            f"got {size}."
        )


def _make_backbone(
    config: dict[str, Any], preprocessor: dict[str, Any], weights: dict[str, np.ndarray], size: int
) -> Backbone:
    is_gated = config.get("use_swiglu_ffn", False)
    names = _LAYER_NAMES[config["model_type"]] | (_GATED_LAYER_NAMES if is_gated else {})
    blocks = [
        _convert_block(weights, f"encoder.layer.{index}.", names)
        for index in range(config["num_hidden_layers"])
    ]
    stored_positions = weights["embeddings.position_embeddings"][0]
    class_token = weights["embeddings.cls_token"][0] + stored_positions[:1]
    patch_positions = _resize_positions(stored_positions[1:], size // config["patch_size"])
    params = {
        "embedding": {
            "projection": _convert_layer(weights, "embeddings.patch_embeddings.projection"),
            "positions": np.concatenate([class_token, patch_positions]),
        },
        "blocks": jax.tree.map(lambda *leaves: np.stack(leaves), *blocks),
        "norm": _convert_layer(weights, "layernorm"),
        "pixel_mean": np.float32(preprocessor["image_mean"]),
        "pixel_stddev": np.float32(preprocessor["image_std"]),
    }
    hidden_width = len(blocks[0]["mlp_output"]["kernel"])
    head_count, epsilon = config["num_attention_heads"], config["layer_norm_eps"]
    return Backbone(
        params,
        vit.PatchEmbedding(config["hidden_size"], config["patch_size"], parent=None),
        vit.Block(head_count, hidden_width, epsilon, is_gated, parent=None),
        size,
    )


def _convert_block(weights: dict[str, np.ndarray], prefix: str, names: dict[str, str]) -> Any:
    block = {name: _convert_layer(weights, prefix + stored) for name, stored in names.items()}
    for name, stored_name in _LAYER_SCALE_NAMES.items():
        scale = weights.get(prefix + stored_name, np.float32(1))
        block[name] = {key: value * scale for key, value in block[name].items()}
    return block


def _convert_layer(weights: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    weight = weights[f"{name}.weight"]
    bias = weights.get(f"{name}.bias", np.zeros(len(weight), np.float32))  # With qkv_bias=false.
    if weight.ndim == 1:
        return {"scale": weight, "bias": bias}
    # PyTorch's layout is (out, in, *spatial), and a patch is flattened as (*spatial, in).
    return {"kernel": np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T, "bias": bias}


def _resize_positions(positions: np.ndarray, grid_size: int) -> np.ndarray:
    """Resizes a square grid of embeddings, (patches, width), with PyTorch's bicubic kernel."""
    stored_size, a = math.isqrt(len(positions)), _CUBIC_COEFFICIENT
    centers = (np.arange(grid_size)[:, None] + 0.5) * stored_size / grid_size - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centers)
    tap_weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)
    matrix = np.einsum(
        "ot,oti->oi", tap_weights, np.eye(stored_size)[taps.clip(0, stored_size - 1)]
    )
    grid = positions.reshape(stored_size, stored_size, -1)
    resized = np.einsum("yi,xj,ijc->yxc", matrix, matrix, grid, optimize=True)
    return resized.reshape(grid_size**2, -1).astype(np.float32)
