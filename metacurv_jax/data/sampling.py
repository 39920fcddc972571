"""The episode sampler for `Classes`. It runs on the device, inside the compiled step."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from metacurv_jax.core import backends, hardware
from metacurv_jax.core.losses import zero_padding
from metacurv_jax.core.types import AnyBatch, Batch, MaskedBatch, Sampler, Stream, Task
from metacurv_jax.data.augmentation_ops.transforms import Augmentation
from metacurv_jax.data.classes import Classes

_MAX_UNROLLED_ITERATIONS = 32


# `jax.jit` hashes the function that it wraps, and only a hash by identity works for arrays.
class EpisodeSampler(struct.PyTreeNode, eq=False):
    """A sampler of classes, and of examples within each class, both without replacement.

    `episodes` constructs it, and documents the static fields.

    Attributes:
        examples: The examples, concatenated in class order, `(example_count, ...)`. When
            streaming, only those at `loaded_indices`.
        class_sizes: The number of examples in each class, `(class_count,)`.
        loaded_indices: When streaming, the sorted index of each row of `examples` in the full
            concatenation. Otherwise None.
        min_sizes: `(min_ways, min_shots)` if the batches are masked. Otherwise None.
        depends_on_key: Tells `trainer` and `evaluator` not to trace the sampler to check this.
    """

    examples: jax.Array | np.ndarray
    class_sizes: np.ndarray
    loaded_indices: np.ndarray | None
    ways: int = struct.field(pytree_node=False)
    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    rotate: bool = struct.field(pytree_node=False)
    augment: Augmentation | None = struct.field(pytree_node=False)
    target_column_count: int = struct.field(pytree_node=False)
    relabel: bool = struct.field(pytree_node=False)
    min_sizes: tuple[int, int] | None = struct.field(pytree_node=False, default=None)

    depends_on_key: ClassVar[bool] = True

    def sample_indices(self, key: jax.Array) -> jax.Array:
        """Samples the example indices of one episode.

        Args:
            key: The episode's PRNG key.

        Returns:
            Indices into the full concatenation of examples, `(ways, shots + queries)`.
        """
        return self._sample_indices_and_mask(key)[0]

    def _sample_indices_and_mask(self, key: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        class_key, example_key, _, _ = jax.random.split(key, 4)
        class_sizes = jnp.asarray(self.class_sizes)
        class_indices = sample_without_replacement(
            class_key, jnp.array(len(class_sizes)), self.ways
        )
        class_offsets = jnp.cumsum(class_sizes) - class_sizes
        sampled_sizes, mask = class_sizes[class_indices], None
        indices_in_class = sample_without_replacement(
            example_key, sampled_sizes, self.shots + self.queries
        )
        if self.min_sizes:
            columns, mask = self._sample_layout(key, sampled_sizes[:, None], *self.min_sizes)
            indices_in_class = jnp.take_along_axis(indices_in_class, columns, axis=1)
        return class_offsets[class_indices, None] + indices_in_class, mask

    def _sample_layout(
        self, key: jax.Array, class_sizes: jax.Array, min_ways: int, min_shots: int
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the sample that fills each slot, and the mask, both `(ways, shots + queries)`.

        Only the first `class_sizes` samples of a class, of shape `(ways, 1)`, are valid.
        """
        ways_key, shots_key = jax.random.split(jax.random.fold_in(key, 4))  # 0 to 3 are in use.
        way_count = jax.random.randint(ways_key, (), min_ways, self.ways + 1, jnp.int32)
        shot_counts = jax.random.randint(
            shots_key, class_sizes.shape, min_shots, self.shots + 1, jnp.int32
        )
        shot_counts = jnp.minimum(shot_counts, class_sizes - 1)
        query_starts = jnp.clip(class_sizes - self.queries, shot_counts, self.shots)
        support_columns = jnp.tile(jnp.arange(self.shots), (self.ways, 1))
        query_columns = query_starts + jnp.arange(self.queries)[None]
        mask = jnp.hstack([support_columns < shot_counts, query_columns < class_sizes])
        mask &= jnp.arange(self.ways)[:, None] < way_count
        return jnp.where(mask, jnp.hstack([support_columns, query_columns]), 0), mask

    def __call__(self, key: jax.Array) -> Task:
        """Samples one episode.

        Args:
            key: The episode's PRNG key.

        Returns:
            A task with `ways * shots` support and `ways * queries` query examples, in class order.
        """
        _, _, rotation_key, augment_key = jax.random.split(key, 4)
        (indices, mask), labels = self._sample_indices_and_mask(key), jnp.arange(self.ways)
        if not self.relabel:
            labels = jnp.searchsorted(jnp.cumsum(self.class_sizes), indices[:, 0], side="right")
        if self.loaded_indices is not None:
            indices = jnp.searchsorted(self.loaded_indices, indices)
        x = jnp.asarray(self.examples)[indices]
        if self.rotate:
            rotation_counts = jax.random.randint(rotation_key, (self.ways,), 0, 4)
            x = jax.vmap(_rotate_by_right_angles)(x, rotation_counts)
        x = to_model_inputs(x)
        if self.augment:
            x = self.augment(augment_key, x.reshape(-1, *x.shape[2:])).reshape(x.shape)
        support_x, query_x = jnp.split(zero_padding(x, mask), [self.shots], axis=1)
        masks = [None, None] if mask is None else jnp.split(mask, [self.shots], axis=1)
        return Task(
            self._make_batch(support_x, labels, masks[0]),
            self._make_batch(query_x, labels, masks[1]),
        )

    def _make_batch(
        self, examples_by_class: jax.Array, labels: jax.Array, mask: jax.Array | None
    ) -> AnyBatch:
        x = examples_by_class.reshape(-1, *examples_by_class.shape[2:])
        if self.target_column_count:
            x, y = x[:, : -self.target_column_count], x[:, -self.target_column_count :]
        else:
            y = jnp.repeat(labels, examples_by_class.shape[1])
            y = y if mask is None else jnp.where(mask.ravel(), y, -1)
        return Batch(x, y) if mask is None else MaskedBatch(x, y, mask.ravel())


def episodes(
    classes: Classes,
    ways: int,
    shots: int,
    queries: int,
    *,
    rotate: bool = False,
    augment: Augmentation | None = None,
    targets: int = 0,
    relabel: bool = True,
    stream: bool | None = None,
    min_ways: int | None = None,
    min_shots: int | None = None,
    allow_small_classes: bool = False,
) -> Sampler:
    """Creates a sampler of few-shot episodes.

    Args:
        classes: The classes to sample from.
        ways: The number of classes in an episode.
        shots: The number of support examples of each class.
        queries: The number of query examples of each class.
        rotate: Whether to rotate each class of an episode by a random multiple of 90 degrees, as
            is standard for Omniglot.
        augment: A function `augment(key, images)`, such as `augmentation("crop", "flip")`.
        targets: For regression with `ways=1`, the number of trailing columns that are the target.
        relabel: Whether an episode's labels are 0 to `ways - 1`. Otherwise a label is the index
            of its class in `classes.rows`.
        stream: Whether to keep the examples on the host, and transfer only those that each block
            of steps reads. The episodes are identical either way. None streams a dataset that
            exceeds the device's memory budget.
        min_ways: If set, each episode's number of classes is uniform in `[min_ways, ways]`.
        min_shots: If set, each class's number of support examples is uniform in
            `[min_shots, shots]`.
        allow_small_classes: Whether a class may have fewer than `shots + queries` examples. A class
            with n >= 2 examples gives at most n - 1 support examples, and up to `queries` of the
            rest.

    Returns:
        A function from a PRNG key to a `Task`, whose support inputs have shape
        `(ways * shots, ...)` and whose query inputs have shape `(ways * queries, ...)`. With any
        of the last three arguments, both sets are a `MaskedBatch`. Its padding is zero, and has
        the label -1.

    Raises:
        ValueError: If `ways`, `shots` or `queries` is < 1, a minimum is out of range, there are
            fewer than `ways` classes, or a class has too few examples.
    """
    class_sizes = np.array([len(rows) for rows in classes.rows.values()], np.int32)
    _check_episode_size(len(class_sizes), ways, shots, queries, min_ways, min_shots)
    _check_class_sizes(list(classes.rows), class_sizes, shots, queries, allow_small_classes)
    rows, examples = classes.get_all_rows(), classes.examples
    sampler = EpisodeSampler(
        examples[:0], class_sizes, None, ways, shots, queries, rotate, augment, targets, relabel
    )
    if min_ways or min_shots or allow_small_classes:
        sampler = sampler.replace(min_sizes=(min_ways or ways, min_shots or shots))
    if stream is None:
        stream = len(rows) * examples[0].nbytes > _get_device_memory_budget()
    if not stream:
        return sampler.replace(examples=np.asarray(examples[rows]))

    def load_examples(indices: np.ndarray) -> Sampler:
        loaded_indices = np.sort(indices, axis=None)
        loaded_examples = np.asarray(examples[rows[loaded_indices]])
        return sampler.replace(examples=loaded_examples, loaded_indices=loaded_indices)

    task_bytes = ways * (shots + queries) * examples[0].size * np.dtype(np.float32).itemsize
    return Stream(sampler.sample_indices, load_examples, task_bytes)


def to_model_inputs(examples: jax.Array) -> jax.Array:
    """Converts stored examples to model inputs.

    Args:
        examples: uint8 images or floating-point features, of any shape.

    Returns:
        The images as float32 in [0, 1], or the features unchanged.
    """
    return examples.astype(jnp.float32) / 255 if examples.dtype == jnp.uint8 else examples


def sample_without_replacement(key: jax.Array, limits: jax.Array, count: int) -> jax.Array:
    """Samples `count` distinct integers from `[0, limit)` for each of `limits`.

    The cost is independent of the limit. Sample `i` is a rank among the `limit - i` remaining
    integers, and a reverse scan converts the ranks to values.

    Args:
        key: A PRNG key.
        limits: The exclusive upper bounds, of any shape. If one is less than `count`, only its
            first `limit` samples are valid.
        count: The number of samples for each limit.

    Returns:
        int32 samples in random order, `(*limits.shape, count)`.
    """
    sample_indices = jnp.broadcast_to(jnp.arange(count), (*limits.shape, count))
    remaining_counts = limits[..., None] - sample_indices
    ranks = jax.random.randint(key, sample_indices.shape, 0, remaining_counts, jnp.int32)

    def shift_later_samples(
        samples: jax.Array, index_and_rank: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        index, rank = index_and_rank
        return samples + ((sample_indices > index) & (samples >= rank[..., None])), None

    scan_inputs = jnp.arange(count - 1), jnp.moveaxis(ranks[..., :-1], -1, 0)
    # Each iteration is elementwise in `samples`, so unrolled iterations fuse into one kernel.
    unroll = _MAX_UNROLLED_ITERATIONS if backends.get_policy().is_launch_bound else 1
    return jax.lax.scan(shift_later_samples, ranks, scan_inputs, reverse=True, unroll=unroll)[0]


def _check_episode_size(
    class_count: int,
    ways: int,
    shots: int,
    queries: int,
    min_ways: int | None,
    min_shots: int | None,
) -> None:
    for name, value in (("ways", ways), ("shots", shots), ("queries", queries)):
        if value < 1:
            raise ValueError(f"{name} must be >= 1, got {value}.")
    for name, minimum, maximum in (("ways", min_ways, ways), ("shots", min_shots, shots)):
        if minimum is not None and not 1 <= minimum <= maximum:
            raise ValueError(f"min_{name} must be between 1 and {name}={maximum}, got {minimum}.")
    if ways > class_count:
        raise ValueError(f"ways must be <= the number of classes ({class_count}), got {ways}.")


def _check_class_sizes(
    class_names: list[str], class_sizes: np.ndarray, shots: int, queries: int, allow_small: bool
) -> None:
    name, size = class_names[class_sizes.argmin()], class_sizes.min()
    if allow_small and size < 2:
        raise ValueError(
            f"Class {name!r} has {size} example, but an episode needs one support example and one "
            "query. Exclude the class."
        )
    if not allow_small and size < shots + queries:
        raise ValueError(
            f"Class {name!r} has {size} examples, but shots={shots} and queries={queries} need "
            f"{shots + queries}. Reduce them, or exclude the class."
        )


def _rotate_by_right_angles(images: jax.Array, rotation_count: jax.Array) -> jax.Array:
    images = jnp.where(rotation_count % 2 == 1, jnp.rot90(images, 1, (1, 2)), images)
    return jnp.where(rotation_count >= 2, jnp.rot90(images, 2, (1, 2)), images)


def _get_device_memory_budget() -> int:
    """Returns 1/4 of an accelerator's memory, or a share of 1 GiB: each CPU device gets a copy."""
    memory_bytes = hardware.get_device_memory()
    return memory_bytes // 4 if memory_bytes else 2**30 // jax.local_device_count()
