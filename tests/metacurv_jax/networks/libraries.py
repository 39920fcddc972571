"""One convolutional network in Linen, NNX and Equinox, and conversions between their layouts."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import metacurv_jax as mc
from tests.helpers import KEY

IMAGE_SHAPE = (4, 4, 2)


class LinenNetwork(nn.Module):
    dropout_rate: float = 0.0
    use_running_average: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(6, (3, 3), use_bias=False, name="conv")(x)
        x = nn.relu(nn.BatchNorm(self.use_running_average, name="norm")(x))
        x = nn.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1)
        x = jnp.tanh(nn.Dense(32, name="wide")(x))
        return nn.Dense(3, name="output")(nn.Dropout(self.dropout_rate)(x, False))


class NnxNetwork(nnx.Module):
    def __init__(self, dropout_rate=0.0, use_running_average=False):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(2, 6, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(6, use_running_average=use_running_average, rngs=rngs)
        self.wide = nnx.Linear(24, 32, rngs=rngs)
        self.dropout = nnx.Dropout(dropout_rate, rngs=rngs)
        self.output = nnx.Linear(32, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
        return self.output(self.dropout(jnp.tanh(self.wide(x.reshape(len(x), -1)))))


class EquinoxNetwork(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    wide: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    output: eqx.nn.Linear

    def __init__(self, dropout_rate=0.0, use_running_average=False):
        self.conv = eqx.nn.Conv2d(2, 6, 3, padding=1, use_bias=False, key=KEY)
        self.norm = eqx.nn.BatchNorm(6, "batch", inference=use_running_average, mode="ema")
        self.wide = eqx.nn.Linear(24, 32, key=KEY)
        self.dropout = eqx.nn.Dropout(dropout_rate)
        self.output = eqx.nn.Linear(32, 3, key=KEY)

    def __call__(self, x, state, *, key):
        x, state = self.norm(self.conv(x.transpose(2, 0, 1)), state)
        x = eqx.nn.MaxPool2d(2, 2)(jax.nn.relu(x)).transpose(1, 2, 0)
        return self.output(self.dropout(jnp.tanh(self.wide(x.ravel())), key=key)), state


NETWORKS = {"linen": LinenNetwork, "nnx": NnxNetwork, "equinox": EquinoxNetwork}


def convert_from_linen(meta, library):
    """Converts meta-parameters of `LinenNetwork`, or their gradient, to those of `library`."""
    if library != "equinox":
        return meta

    def convert_leaf(leaf):
        if isinstance(leaf, mc.Factors):
            return leaf.replace(roles=leaf.roles[::-1])
        if leaf is None or leaf.ndim < 2:
            return leaf
        return leaf.T if leaf.ndim == 2 else leaf.transpose(3, 2, 0, 1)

    def convert_layer(layer):
        return {
            "bias" if name == "bias" else "weight": convert_leaf(leaf)
            for name, leaf in layer.items()
        }

    return mc.MetaParams(
        *(tree and {name: convert_layer(layer) for name, layer in tree.items()} for tree in meta)
    )
