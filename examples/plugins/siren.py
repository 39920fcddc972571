"""A SIREN (Sitzmann et al., 2020) that is meta-learned to fit an image in two gradient steps.

The file is a config, and the data, model and metric plug-ins that it names. From the repository's
root, this command trains on Omniglot:

    python -m experiments.main --config=examples/plugins/siren.py

`--config.data.options.path=DIR` reads a local copy. Add `--config.data.options.source=folder` if
DIR has your own images, in one subdirectory per class. docs/extending.md compares three methods.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

import metacurv_jax as mc
from experiments.recipes import configure
from metacurv_jax import data

IMAGE_SIZE = 28


class Siren(nn.Module):
    """An MLP with sine activations, from a pixel's coordinates to its channels in [0, 1]."""

    outputs: int
    width: int = 48
    depth: int = 3
    frequency: float = 30.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x`, of shape (pixels, 2), to an array of shape (pixels, outputs)."""
        # These bounds keep the distribution of the activations equal in all layers.
        hidden_bound = (6 / self.width) ** 0.5 / self.frequency
        for bound in [1 / x.shape[-1], *[hidden_bound] * (self.depth - 1)]:
            x = jnp.sin(self.frequency * nn.Dense(self.width, kernel_init=_make_uniform(bound))(x))
        return 0.5 + nn.Dense(self.outputs, kernel_init=_make_uniform(hidden_bound), name="head")(x)


def _make_uniform(bound: float) -> nn.initializers.Initializer:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound)


def make_model(outputs: int, options: dict | None = None) -> Siren:
    """Returns the model. `options` may set its `width`, `depth` and `frequency`."""
    return Siren(outputs, **(options or {}))


def load_tasks(options: dict | None = None) -> dict:
    """Returns a sampler for each split. `options` has the arguments of `read_splits`."""
    # As a leaf of a `Partial`, an array is an argument of the compiled step, not a constant in it.
    return {
        split: jax.tree_util.Partial(sample_task, classes.examples[classes.get_all_rows()])
        for split, classes in read_splits(**(options or {}))._asdict().items()
    }


def read_splits(source: str = "omniglot", path: str = "", size: int = IMAGE_SIZE) -> data.Splits:
    """Reads a benchmark's images, or with `source="folder"` those in `path`, at `size` pixels."""
    if source != "folder":
        return data.load_benchmark(source, path, size=size)
    classes, split_by_class = data.read_folder(path, data.ImageFormat(size))
    return data.split_by_seed(classes, ways=1, assigned=split_by_class)


def sample_task(images: jax.Array, key: jax.Array, size: tuple) -> mc.Task:
    """Draws one of `images`, and `size.shots` support and `size.queries` query pixels of it."""
    image_key, support_key, query_key = jax.random.split(key, 3)
    image = jnp.asarray(images)[jax.random.randint(image_key, (), 0, len(images))]
    axis = np.linspace(-1, 1, len(image), dtype=np.float32)
    coordinates = jnp.asarray(np.stack(np.meshgrid(axis, axis, indexing="ij"), -1).reshape(-1, 2))
    pixels = image.reshape(len(coordinates), -1) / 255

    def select_pixels(key: jax.Array, count: int) -> mc.Batch:
        if count == len(pixels):
            return mc.Batch(coordinates, pixels)
        indices = jax.random.choice(key, len(pixels), (count,), replace=False)
        return mc.Batch(coordinates[indices], pixels[indices])

    return mc.Task(select_pixels(support_key, size.shots), select_pixels(query_key, size.queries))


def psnr(predictions: np.ndarray, targets: np.ndarray) -> float:
    """Returns the peak signal-to-noise ratio in decibels, for `targets` in [0, 1]."""
    return -10 * np.log10(np.mean((predictions - targets) ** 2))


def get_config() -> ConfigDict:
    """Returns the config. Both the support set and the queries are all pixels of the image."""
    return configure(
        {
            "data.name": "examples.plugins.siren:load_tasks",
            "data.shots": IMAGE_SIZE**2,
            "model.name": "examples.plugins.siren:make_model",
            "inner.steps": 2,
            "inner.rate": 0.01,
            "train.steps": 500,
            "train.tasks": 2,
            "train.rate": 1e-3,
            "train.schedule": "cosine",
            "eval.every": 250,
            "eval.val_episodes": 100,
            "eval.episodes": 500,
            "eval.ensemble": False,
            "eval.metrics": ("examples.plugins.siren:psnr",),
        }
    )
