"""The pretrained backbone of `model.backbone`, as the last step of a run's preprocessing."""

import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from experiments.builders.input_spec import BackboneSpec, InputSpec
from metacurv_jax.core import backends
from metacurv_jax.data.sampling import to_model_inputs
from metacurv_jax.models import pretrained
from metacurv_jax.models.backbone import Backbone

# A second batch uses the cores during the serial parts of the first, or overlaps a GPU's transfers.
_CONCURRENT_BATCH_COUNT = 2
_MAX_PENDING_BATCHES = 16


class ImageEncoder:
    """Maps uint8 images to a model's inputs: features, or the tokens that adapted blocks take.

    Attributes:
        backbone: The frozen weights, on the host.
        block_count: The number of last blocks that belong to the model, or 0 for features.
    """

    def __init__(self, backbone: Backbone, block_count: int) -> None:
        """Stores its arguments, which are the attributes."""
        self.backbone, self.block_count = backbone, block_count

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one encoded image."""
        token_count, width = self.backbone.params["embedding"]["positions"].shape
        return (token_count, width) if self.block_count else (width,)

    def apply(self, images: jax.Array) -> jax.Array:
        """Encodes uint8 images, (count, size, size, channels), in a traced program."""
        return _encode_images(self.backbone, images, self.block_count)

    def encode(self, images: np.ndarray) -> np.ndarray:
        """Encodes uint8 images, (count, size, size, channels)."""
        return np.array(list(self.iterate_outputs(images)))

    def iterate_outputs(self, images: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the encoding of each of `images`, which may be memory-mapped."""
        return self._map_batches(_encode_images, images)

    def iterate_features(self, tokens: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the frozen features for each row of `tokens`, from `iterate_outputs`."""
        return self._map_batches(_apply_last_blocks, tokens)

    def _map_batches(self, function: Any, inputs: np.ndarray) -> Iterator[np.ndarray]:
        # A fixed size gives one compilation, and the same rounding for an image in any batch.
        batch_size, backbone = backends.get_policy().encoder_batch_size, self._device_backbone

        # JAX's contexts, such as the precision, are thread-local, so this thread compiles.
        batch_spec = jax.ShapeDtypeStruct((batch_size, *inputs.shape[1:]), inputs.dtype)
        compiled = function.lower(backbone, batch_spec, self.block_count).compile()

        def apply_to_batch(start: int) -> np.ndarray:
            batch = inputs[start : start + batch_size]
            return np.asarray(compiled(backbone, np.resize(batch, batch_spec.shape)))[: len(batch)]

        starts = range(0, len(inputs), batch_size)
        with ThreadPoolExecutor(_CONCURRENT_BATCH_COUNT) as executor:
            for index in range(0, len(starts), _MAX_PENDING_BATCHES):
                pending_starts = starts[index : index + _MAX_PENDING_BATCHES]
                for outputs in executor.map(apply_to_batch, pending_starts):
                    yield from outputs

    @functools.cached_property
    def _device_backbone(self) -> Backbone:
        return jax.device_put(self.backbone)


def attach_backbone(config: ConfigDict, input_spec: InputSpec) -> InputSpec:
    """Returns `input_spec` for a model that takes the encodings of `model.backbone`.

    Raises:
        ValueError: If the examples are not square images of a size that the backbone takes.
        OSError: If the backbone cannot be found.
    """
    if not input_spec.image_format:
        raise ValueError(
            f"model.backbone={config.model.backbone} takes image files, but data.name="
            f"{config.data.name} has none. Set model.backbone=None, and data.size for an .npz file."
        )
    block_count = _count_adapted_blocks(config)
    encoder, digest = _load_encoder(config.model.backbone, input_spec.shape[0], block_count)
    spec = BackboneSpec(config.model.backbone, digest, block_count, input_spec.shape)
    return dataclasses.replace(input_spec, shape=encoder.output_shape, backbone=spec)


def get_encoder(name: str, input_spec: InputSpec) -> ImageEncoder:
    """Loads the encoder of a run, once for each process.

    Args:
        name: The location of the weights, which may have moved since training.
        input_spec: The run's inputs, with a backbone.

    Raises:
        ValueError: If the weights are not those that the run was trained with.
        OSError: If the backbone cannot be found.
    """
    spec = input_spec.backbone
    assert spec
    encoder, digest = _load_encoder(name, spec.image_shape[0], spec.block_count)
    if digest != spec.digest:
        raise ValueError(
            f"The weights of the backbone {name} have the SHA-256 digest {digest}, but the run was "
            f"trained with {spec.name}, whose digest was {spec.digest}. Restore those weights."
        )
    return encoder


def check_backbone(config: ConfigDict) -> None:
    """Loads `model.backbone`, so that its errors precede the slow decoding of the images.

    Raises:
        ValueError: If the backbone is invalid, or does not suit `data.size` or `data.augment`.
        OSError: If the backbone cannot be found.
    """
    if config.data.augment or config.shot.pretrain_steps:
        raise ValueError(
            "data.augment and shot.pretrain_steps augment images, but model.backbone encodes each "
            "image only once. Remove them, or use --config=folder:scratch."
        )
    if config.data.size:
        _load_encoder(config.model.backbone, config.data.size, _count_adapted_blocks(config))


def _count_adapted_blocks(config: ConfigDict) -> int:
    return config.model.lora_blocks if config.model.lora_rank else 0


def _find_files(name: str) -> pretrained.BackboneFiles:
    try:
        return pretrained.find_backbone(name)
    except OSError as error:
        raise OSError(
            f"{error} Copy its config.json, preprocessor_config.json and model.safetensors to a "
            "directory and pass that as --config.model.backbone (--backbone for "
            "experiments.predict), or train without a backbone with --config=folder:scratch."
        ) from error


@functools.lru_cache(2)
def _load_encoder(name: str, size: int, block_count: int) -> tuple[ImageEncoder, str]:
    digest = _find_files(name).compute_digest()
    try:
        backbone = pretrained.load_backbone(name, size)
    except ValueError as error:
        raise ValueError(
            f"{error} Check model.backbone and data.size, or use --config=folder:scratch."
        ) from error
    if block_count > backbone.depth:
        raise ValueError(
            f"model.lora_blocks must be at most {backbone.depth}, the depth of {name}, got "
            f"{block_count}."
        )
    return ImageEncoder(backbone, block_count), digest


@functools.partial(jax.jit, static_argnums=2)
def _encode_images(backbone: Backbone, images: jax.Array, block_count: int) -> jax.Array:
    pixels = to_model_inputs(images).repeat(3 // images.shape[-1], axis=-1)  # For grayscale.
    return backbone.apply_prefix(pixels, block_count) if block_count else backbone(pixels)


_apply_last_blocks = jax.jit(Backbone.apply_last_blocks, static_argnums=2)
