"""Builds the model that a config's `model` keys describe.

To add a model, write a `ModelBuilder` and add it to `MODELS`. A key that is None keeps the
model's default.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import flax.linen as nn
import jax
from ml_collections import ConfigDict

from experiments.builders.image_encoder import get_encoder
from experiments.builders.input_spec import InputSpec
from experiments.configuration.loading import override_config
from experiments.configuration.registry import (
    IMPORT_PATH,
    BoundFunction,
    bind_plugin,
    call_factory_once,
    import_plugin,
    list_parameters,
    resolve_name,
)
from metacurv_jax import Network, from_flax, models, rl
from metacurv_jax.networks.base import Normalization
from metacurv_jax.networks.conversion import to_network

# Takes `config.model`, the input spec and the number of outputs.
ModelBuilder: TypeAlias = Callable[[ConfigDict, InputSpec, int | None], nn.Module]

_MAX_CACHED_NETWORKS = 4
_MAX_PROJECTION_WIDTH = 8192
_DEFAULT_MLP_WIDTH = 40
_DEFAULT_POLICY_WIDTH = 100
_DEFAULT_HIDDEN_LAYER_COUNT = 2
_MIN_POOLED_IMAGE_SIZE = 16  # Four pooling layers each halve the height and the width.


def make_model(
    config: ConfigDict,
    input_spec: InputSpec,
    output_count: int | None,
    model_class: Callable[..., nn.Module] | None = None,
) -> Any:
    """Builds the model for classification or regression.

    Args:
        config: Its `model` keys describe the model.
        input_spec: The model's inputs.
        output_count: The width of the head. With None, the model returns features.
        model_class: `Method.model_class`, which replaces `model.name` if it is not None.

    Raises:
        ValueError: If `model.name` is unknown, or the model does not support the other keys or
            the inputs.
    """
    if config.model.lora_rank and (model_class or config.model.name != "projection"):
        raise ValueError(
            f"model.lora_rank needs model.name=projection, and a method that takes any model. Got "
            f"model.name={config.model.name} and method={config.method}."
        )
    if model_class is None:
        build_model = resolve_name("model.name", config.model.name, MODELS)
        model = build_model(config.model, input_spec, output_count)
        if config.data.revision == 1 and isinstance(model, nn.Module):
            # Release 0.1.0 never used running statistics, so its runs have none.
            return from_flax(model, config.model.normalization, running_statistics=False)
        return model
    if not input_spec.has_features or len(input_spec.shape) != 1:
        raise ValueError(
            f"method={config.method} takes feature vectors, got {input_spec.kind} of shape "
            f"{input_spec.shape}. Use configs/features.py, or another method."
        )
    options = _drop_none(dropout=config.model.dropout, partner_scale=config.shot.partner_scale)
    return model_class(input_spec.shape[0], **options)


def make_network(
    config: ConfigDict,
    input_spec: InputSpec,
    output_count: int | None,
    normalization: Normalization,
) -> Network:
    """Returns the result of `make_model` as pure functions, with another `normalization`."""
    config = override_config(config, {"model.normalization": normalization})
    return to_network(make_model(config, input_spec, output_count), normalization)


def make_policy(config: ConfigDict, family: rl.Family) -> nn.Module:
    """Builds the policy for reinforcement learning.

    Args:
        config: Its `model` keys describe the policy.
        family: The environments, which determine the actions.

    Raises:
        ValueError: If `model.name` is not in `POLICIES`, or the MLP does not support a key.
    """
    config = override_config(config, {"model.normalization": "transductive"})  # As `rl.build`.
    return resolve_name("model.name", config.model.name, POLICIES)(config.model, family)


def _make_mlp(model_config: ConfigDict, _: InputSpec, output_count: int | None) -> nn.Module:
    hidden_sizes = _get_hidden_sizes(model_config, _DEFAULT_MLP_WIDTH)
    options = _drop_none(norm=model_config.norm, dropout=model_config.dropout)
    return models.MLP(output_count, hidden_sizes, stddev=model_config.stddev, **options)


def _make_projection(
    model_config: ConfigDict, input_spec: InputSpec, output_count: int | None
) -> nn.Module:
    dropout = model_config.dropout or 0.0
    if not (input_spec.backbone and input_spec.backbone.block_count):
        if (width := math.prod(input_spec.shape)) > _MAX_PROJECTION_WIDTH:
            raise ValueError(
                f"model.name=projection takes at most {_MAX_PROJECTION_WIDTH} features, got "
                f"{width}. Set model.backbone for images, or use --config=folder:scratch."
            )
        return models.Projection(output_count, dropout=dropout)
    encoder = get_encoder(model_config.backbone, input_spec)
    blocks = models.AdaptedBlocks(encoder.backbone, encoder.block_count, model_config.lora_rank)
    return models.Projection(output_count, blocks, dropout)


def _make_wide_deep(model_config: ConfigDict, _: InputSpec, output_count: int | None) -> nn.Module:
    return models.WideDeep(output_count, _get_hidden_sizes(model_config, _DEFAULT_MLP_WIDTH))


def _make_conv4(
    model_config: ConfigDict, input_spec: InputSpec, output_count: int | None, *, pooled: bool
) -> nn.Module:
    _check_image_shape(model_config, input_spec, _MIN_POOLED_IMAGE_SIZE if pooled else 1)
    _check_depth_is_unset(model_config)
    return models.Conv4(output_count, pooled=pooled, **_get_convnet_options(model_config))


def _make_resnet12(
    model_config: ConfigDict, input_spec: InputSpec, output_count: int | None
) -> nn.Module:
    _check_image_shape(model_config, input_spec, _MIN_POOLED_IMAGE_SIZE)
    _check_depth_is_unset(model_config)
    return models.ResNet12(output_count, **_get_convnet_options(model_config))


def _make_wide_resnet(
    model_config: ConfigDict, input_spec: InputSpec, output_count: int | None
) -> nn.Module:
    _check_image_shape(model_config, input_spec, min_size=1)
    options = _get_convnet_options(model_config) | _drop_none(depth=model_config.depth)
    return models.WideResNet(output_count, **options)


def _make_user_model(model_config: ConfigDict, _: object, output_count: Any) -> Any:
    """Calls the plug-in. For a policy with continuous actions, `output_count` is their shape."""
    name, options = model_config.name, model_config.options
    if "key" not in list_parameters(import_plugin("model.name", name)):
        model = call_factory_once("model.name", name, options, outputs=output_count)
        return _check_model(name, model, model_config.normalization)
    factory = bind_plugin("model.name", name, options, outputs=output_count, key=None)
    return _make_seeded_network(name, factory, output_count, model_config.normalization)


@functools.lru_cache(_MAX_CACHED_NETWORKS)
def _make_seeded_network(
    name: str, factory: BoundFunction, output_count: int | None, normalization: Normalization
) -> Network:
    """Returns a network whose `init` calls `factory`, so that its weights depend on the seed.

    An NNX or Equinox module holds the weights that it was constructed with.
    """

    def construct_network(key: jax.Array) -> Network:
        model = _check_model(name, factory(outputs=output_count, key=key), normalization)
        return to_network(model, normalization)

    with jax.ensure_compile_time_eval():  # The cache must not hold the caller's tracers.
        network = construct_network(jax.random.key(0))
    return network._replace(init=lambda key, inputs: construct_network(key).init(key, inputs))


def _check_model(name: str, model: Any, normalization: Normalization) -> Any:
    """Returns a plug-in's `model`. A network from an adapter gets the config's `normalization`."""
    if isinstance(model, Network) and model.with_normalization:
        is_transductive = model.apply_with_support is None
        is_equal = is_transductive == (normalization == "transductive")
        return model if is_equal else model.with_normalization(normalization)
    # A `Network` is a tuple, and so is an Equinox module with its state.
    if isinstance(model, type) or not (callable(model) or isinstance(model, tuple)):
        raise ValueError(
            f"model.name={name} returned {model!r:.80}. Return an instance of a Linen, NNX or "
            "Equinox module, or a metacurv_jax.Network."
        )
    return model


def _make_mlp_policy(model_config: ConfigDict, family: rl.Family) -> nn.Module:
    for key in ("norm", "dropout"):
        if model_config[key]:
            raise ValueError(
                f"The MLP policy does not support model.{key}={model_config[key]}. "
                f"Remove it, or set model.name={IMPORT_PATH}."
            )
    hidden_sizes = _get_hidden_sizes(model_config, _DEFAULT_POLICY_WIDTH)
    return rl.policy_for(family, hidden_sizes, model_config.stddev or 1.0)


def _make_user_policy(model_config: ConfigDict, family: rl.Family) -> nn.Module:
    return _make_user_model(model_config, family, rl.policy_for(family).actions)


MODELS: dict[str, ModelBuilder] = {
    "mlp": _make_mlp,
    "projection": _make_projection,
    "wide_deep": _make_wide_deep,
    "conv4": functools.partial(_make_conv4, pooled=True),
    "conv4_strided": functools.partial(_make_conv4, pooled=False),
    "resnet12": _make_resnet12,
    "wrn": _make_wide_resnet,
    IMPORT_PATH: _make_user_model,
}
POLICIES: dict[str, Callable[[ConfigDict, rl.Family], nn.Module]] = {
    "mlp": _make_mlp_policy,
    IMPORT_PATH: _make_user_policy,
}


def _get_hidden_sizes(model_config: ConfigDict, default_width: int) -> tuple[int, ...]:
    depth = _DEFAULT_HIDDEN_LAYER_COUNT if model_config.depth is None else model_config.depth
    return (model_config.width or default_width,) * depth


def _get_convnet_options(model_config: ConfigDict) -> dict[str, Any]:
    return _drop_none(
        norm=model_config.norm,
        dropout=model_config.dropout,
        width=model_config.width,
        head_stddev=model_config.stddev,
        initializer=model_config.initializer,
    )


def _check_image_shape(model_config: ConfigDict, input_spec: InputSpec, min_size: int) -> None:
    if input_spec.backbone:
        raise ValueError(
            f"model.name={model_config.name} takes images, but model.backbone="
            f"{model_config.backbone} turns them into features. Use --config=folder:scratch."
        )
    if len(input_spec.shape) != 3 or min(input_spec.shape[:2]) < min_size:
        raise ValueError(
            f"model.name={model_config.name} cannot take examples of shape {input_spec.shape}. "
            f"Use model.name=mlp, or images with data.size >= {min_size}."
        )


def _check_depth_is_unset(model_config: ConfigDict) -> None:
    if model_config.depth is not None:
        raise ValueError(
            f"model.name={model_config.name} has a fixed depth, got "
            f"model.depth={model_config.depth}. Set model.depth=None."
        )


def _drop_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
