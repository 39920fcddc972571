"""Composes small random networks from plain JAX operations."""

import jax
import jax.numpy as jnp
import numpy as np

from metacurv_jax.networks.batch_norm import scale_and_shift
from tests.metacurv_jax.execution.activations import FALSE_RELUS

WAYS = 3


class RandomNetwork:
    """A function of `params` and images, with a random architecture that depends only on `seed`.

    Attributes:
        params: The arrays of all layers, by name.
        input_shape: The shape of one channels-last image.
        description: The options of each layer, for the message of a failed test.
    """

    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)
        self._layers = []
        self.params, self.description = {}, []
        self._rank = self._choose(1, 2, 2, 2)
        self.input_shape = (*self._rng.integers(7, 11, self._rank).tolist(), self._choose(1, 1, 2))
        self._shape = self.input_shape
        for _ in range(self._choose(1, 1, 2)):
            self._add_block()
        self._append(lambda params, x: x.reshape(len(x), -1))
        if self._choose(False, True):
            self._append(self._make_dense(5), self._make_activation())
            if self._choose(False, True):
                shared_layer = self._make_dense(5)
                self._append(shared_layer, self._make_activation(), shared_layer)
        self._append(self._make_dense(WAYS))

    def apply(self, params, x, key=None):
        return _chain(self._layers)(params, x)

    def _choose(self, *options):
        return options[self._rng.integers(len(options))]

    def _add_param(self, shape, scale=1.0):
        name = f"array_{len(self.params)}"
        self.params[name] = jnp.asarray(scale * self._rng.normal(size=shape))
        return name

    def _append(self, *layers):
        self._layers += layers
        x = jax.ShapeDtypeStruct((2, *self._shape), float)
        self._shape = jax.eval_shape(_chain(layers), self.params, x).shape[1:]

    def _add_block(self):
        """Appends a convolution, and then normalization, activation and pooling at random."""
        layout = self._choose("channels_last", "channels_last", "channels_first", "per_example")
        kind = self._choose("plain", "plain", "plain", "residual", "shared")
        wrap = self._choose(None, None, None, jax.jit, jax.checkpoint)
        self.description.append((layout, kind, wrap))
        channels = self._choose(2, 4, 20) if kind == "plain" else self._shape[-1]
        convolution, output_shape = self._make_convolution(layout, channels, kind != "plain")
        layers = [convolution]
        if kind == "residual":
            layers = [lambda params, x: x + convolution(params, x)]
        if kind == "shared":
            layers += [self._make_activation(), convolution]
        pointwise = [self._make_normalization(layout, channels), self._make_activation()]
        layers += pointwise[:: self._choose(1, 1, -1)]
        if min(output_shape) >= 3 and self._choose(True, True, True, False):
            layers.append(self._make_pooling(layout))
        block = _apply_in_layout(_chain(layers), layout)
        self._append(wrap(block) if wrap else block)

    def _make_convolution(self, layout, channels, keeps_shape):
        *input_shape, in_channels = self._shape
        groups = self._choose(1, 1, 2) if in_channels % 2 == channels % 2 == 0 else 1
        window = tuple(min(size, self._choose(1, 2, 3, 3, 3)) for size in input_shape)
        options = {"window_strides": (1,) * self._rank, "padding": "SAME"}
        if not keeps_shape and min(input_shape) >= 6 and self._choose(False, True):
            options = {
                name: [self._choose(*choices) for _ in window]
                for name, choices in {
                    "window_strides": (1, 1, 2),
                    "padding": ((0, 0), (1, 1), (2, 0), (-1, 1)),
                    "lhs_dilation": (1, 1, 1, 2),
                    "rhs_dilation": (1, 1, 2),
                }.items()
            }
        spatial = "HW"[: self._rank]
        if layout == "channels_last":
            axes = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
            kernel_shape = *window, in_channels // groups, channels
        else:
            axes = f"NC{spatial}", f"OI{spatial}", f"NC{spatial}"
            kernel_shape = channels, in_channels // groups, *window
        kernel = self._add_param(kernel_shape, (np.prod(kernel_shape) / channels) ** -0.5)
        bias = self._choose(False, True) and self._add_channel_param(layout, channels)
        self.description.append((kernel_shape, groups, bool(bias), options))

        def convolve(params, x):
            is_example = layout == "per_example"
            y = jax.lax.conv_general_dilated(
                x[None] if is_example else x,
                params[kernel],
                dimension_numbers=axes,
                feature_group_count=groups,
                **options,
            )
            y = y[0] if is_example else y
            return y + bias(params) if bias else y

        x = jax.ShapeDtypeStruct((2, *self._shape), float)
        y = jax.eval_shape(_apply_in_layout(convolve, layout), self.params, x)
        return convolve, y.shape[1:-1]

    def _add_channel_param(self, layout, channels):
        """Returns a function from `params` to a vector of both signs that broadcasts to images."""
        name = self._add_param((channels,))
        return lambda params: params[name].reshape(self._get_axis_sizes(layout, 1, channels))

    def _get_axis_sizes(self, layout, spatial_size, channel_size=1):
        spatial = (spatial_size,) * self._rank
        return {
            "channels_last": (1, *spatial, channel_size),
            "channels_first": (1, channel_size, *spatial),
            "per_example": (channel_size, *spatial),
        }[layout]

    def _make_normalization(self, layout, channels):
        form = self._choose("none", "folded", "folded", "centered", "divided", "quadratic")
        is_batch_norm = self._choose(True, True, False)
        self.description.append((form, is_batch_norm))
        if form == "none":
            return lambda params, x: x
        scale, bias = (self._add_channel_param(layout, channels) for _ in range(2))
        axes = [axis for axis, size in enumerate(self._get_axis_sizes(layout, 1, 0)) if size]
        axes = axes if is_batch_norm or layout == "per_example" else axes[1:]

        def compute_mean(x):
            mean = x.mean(axes, keepdims=True)
            is_mapped = is_batch_norm and layout == "per_example"
            return jax.lax.pmean(mean, "examples") if is_mapped else mean

        def normalize(params, x):
            mean = compute_mean(x)
            variance = compute_mean(x * x) - mean**2 + 0.1
            gain = scale(params) * jax.lax.rsqrt(variance)
            if form == "centered":
                return (x - mean) * gain + bias(params)
            if form == "divided":
                return bias(params) + scale(params) * ((x - mean) / jnp.sqrt(variance))
            apply_fn = scale_and_shift if form == "folded" else _QUADRATIC_SCALE_AND_SHIFT
            return apply_fn(x, gain, bias(params) - mean * gain)

        return normalize

    def _make_activation(self):
        name = self._choose("relu", "relu", "relu", "tanh", self._choose(*FALSE_RELUS))
        self.description.append(name)
        activation = {"relu": jax.nn.relu, "tanh": jnp.tanh, **FALSE_RELUS}[name]
        return lambda params, x: activation(x)

    def _make_pooling(self, layout):
        size, stride, padding = self._choose(
            *[(2, 2, "VALID")] * 3, (3, 3, "VALID"), (3, 2, "VALID"), (2, 2, "SAME"), (2, 1, "SAME")
        )
        initial_value, reducer = self._choose(*[(-jnp.inf, jax.lax.max)] * 5, (0.0, jax.lax.add))
        self.description.append((size, stride, padding, reducer.__name__))
        window, strides = (self._get_axis_sizes(layout, each) for each in (size, stride))
        return lambda params, x: jax.lax.reduce_window(
            x, initial_value, reducer, window, strides, padding
        )

    def _make_dense(self, width):
        kernel = self._add_param((self._shape[-1], width), self._shape[-1] ** -0.5)
        bias = self._add_param((width,))
        return lambda params, x: x @ params[kernel] + params[bias][None]


def _chain(layers):
    def apply_layers(params, x):
        for layer in layers:
            x = layer(params, x)
        return x

    return apply_layers


def _apply_in_layout(block, layout):
    """Returns `block` as a function of a channels-last batch."""
    if layout == "channels_last":
        return block
    if layout == "per_example":
        block = jax.vmap(block, (None, 0), axis_name="examples")
    return lambda params, x: jnp.moveaxis(block(params, jnp.moveaxis(x, -1, 1)), 1, -1)


def _make_quadratic_scale_and_shift():
    def scale_and_shift(x, gain, shift):
        return x * gain + shift - x * x / 4

    return jax.jit(scale_and_shift)


_QUADRATIC_SCALE_AND_SHIFT = _make_quadratic_scale_and_shift()
