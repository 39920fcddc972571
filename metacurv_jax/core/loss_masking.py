"""Restricts any loss to the valid examples of a padded batch.

A loss with a parameter named `mask` does so itself. For any other, each of a few strategies is
compared with the loss of the valid rows of synthetic batches, and one that agrees is used.
"""

import functools
import inspect
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from metacurv_jax.core.losses import Loss, MaskedLoss, expand_mask, is_classification, masked_mean
from metacurv_jax.core.padding import ABSENT_LOGIT, fill_padding, has_class_logits
from metacurv_jax.core.types import PyTree

# Maps `(loss, outputs, targets, mask)` to the loss of the valid examples.
_Strategy: TypeAlias = Callable[[Loss, PyTree, PyTree, jax.Array], jax.Array]

# The labels that losses ignore by convention: the usual one, PyTorch's, and a padding token.
_IGNORED_LABELS = (-1, -100, 0)
_PROBE_MASK = np.array([True, True, False, True, True, False])
_PROBE_TOLERANCE = 1e-4
_REMEDY = (
    "Give it a parameter `mask=None`, which receives booleans of shape (examples,), and reduce "
    "with masked_mean(values, mask)."
)


def mask_loss(loss: Loss, mask: jax.Array | None, *, compares_logits: bool = False) -> Loss:
    """Restricts a loss to the valid examples.

    Args:
        loss: `loss(outputs, targets)` returns a scalar. Unless it has a parameter named `mask`, it
            must be a mean or a sum over examples, or ignore the label -1, -100 or 0.
        mask: Booleans of shape `(examples,)` that are False for padding, or None.
        compares_logits: Whether `targets` are logits like `outputs`, with the same absent classes.

    Returns:
        `loss` if `mask` is None, and otherwise a `MaskedLoss`. Calling that raises `ValueError` if
        it would not equal the loss of the unpadded batch.
    """
    if mask is None:
        return loss

    def compute_loss(outputs: PyTree, targets: PyTree) -> jax.Array:
        outputs, targets = fill_padding((outputs, targets), mask)
        if "mask" in inspect.signature(loss).parameters:
            return loss(outputs, targets, mask=mask)  # type: ignore[call-arg]
        strategy = _select_strategy(loss, outputs, targets)
        if compares_logits or has_class_logits(outputs, targets):
            _check_ignores_absent_classes(loss, outputs, targets)
        return strategy(loss, outputs, targets, mask)

    return MaskedLoss(compute_loss, mask)


def _average_examples(loss: Loss, outputs: PyTree, targets: PyTree, mask: jax.Array) -> jax.Array:
    batches_of_one = jax.tree.map(lambda x: x[:, None], (outputs, targets))
    return masked_mean(jax.vmap(loss)(*batches_of_one), mask)


def _sum_examples(loss: Loss, outputs: PyTree, targets: PyTree, mask: jax.Array) -> jax.Array:
    return _average_examples(loss, outputs, targets, mask) * jnp.sum(mask)


def _relabel_padding(
    label: int, loss: Loss, outputs: PyTree, targets: PyTree, mask: jax.Array
) -> jax.Array:
    return loss(outputs, jnp.where(expand_mask(mask, targets.shape), targets, label))


def _list_ignorable_labels(outputs: PyTree, targets: PyTree) -> list[int]:
    if not is_classification(outputs, targets):
        return []
    return [label for label in _IGNORED_LABELS if label >= jnp.iinfo(targets.dtype).min]


def _list_strategies(outputs: PyTree, targets: PyTree) -> list[_Strategy]:
    labels = _list_ignorable_labels(outputs, targets)
    relabelings = (functools.partial(_relabel_padding, label) for label in labels)
    return [_average_examples, _sum_examples, *relabelings]


def _select_strategy(loss: Loss, outputs: PyTree, targets: PyTree) -> _Strategy:
    """Returns the first strategy that gives the unpadded loss of every synthetic batch."""
    class_count = outputs.shape[-1] if is_classification(outputs, targets) else 2
    probe_outputs, probe_targets = _make_probe_batch(outputs, targets, class_count)
    target_variants = [probe_targets]
    for label in _list_ignorable_labels(outputs, targets):
        target_variants.append(probe_targets.copy())
        target_variants[-1].flat[0] = label
    results = np.array(
        [_run_probe(_compute_strategy_losses, loss, probe_outputs, x) for x in target_variants]
    )
    results = results[np.isfinite(results[:, 0])]  # The loss need not be defined for every label.
    for index, strategy in enumerate(_list_strategies(outputs, targets), 1):
        if len(results) and _is_close(results[:, index], results[:, 0]):
            return strategy
    raise ValueError(
        f"The loss {_get_name(loss)} is not a mean or a sum of one term for each example, so the "
        f"padding of a MaskedBatch would change it. {_REMEDY}"
    )


def _check_ignores_absent_classes(loss: Loss, outputs: jax.Array, targets: jax.Array) -> None:
    batch = _make_probe_batch(outputs, targets, outputs.shape[1] - 1)
    if not _is_close(*_run_probe(_compute_absent_class_losses, loss, *batch)):
        raise ValueError(
            f"The loss {_get_name(loss)} depends on classes that have no probability, as label "
            "smoothing does, so the absent classes of a MaskedBatch would change it. "
            f"{_REMEDY} Use only the classes for which `logits > ABSENT_LOGIT`."
        )


@jax.jit
def _compute_strategy_losses(loss: Loss, outputs: PyTree, targets: PyTree) -> jax.Array:
    """Returns the loss of the valid rows, followed by the result of each strategy."""
    expected = loss(*jax.tree.map(lambda x: x[_PROBE_MASK], (outputs, targets)))
    mask, strategies = jnp.asarray(_PROBE_MASK), _list_strategies(outputs, targets)
    return jnp.stack([expected, *(compute(loss, outputs, targets, mask) for compute in strategies)])


@jax.jit
def _compute_absent_class_losses(loss: Loss, logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the loss when the last class is absent, and the loss without that class."""

    def compute_loss(change_fn: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return loss(change_fn(logits), change_fn(targets) if targets.ndim == 2 else targets)

    try:
        expected = compute_loss(lambda x: x[:, :-1])
    except (TypeError, ValueError):  # The loss has a fixed class count, as class weights do.
        expected = compute_loss(lambda x: x.at[:, -1].set(ABSENT_LOGIT / 2))
    return jnp.stack([compute_loss(lambda x: x.at[:, -1].set(ABSENT_LOGIT)), expected])


def _run_probe(probe_fn: Callable[..., jax.Array], loss: Loss, *batch: PyTree) -> np.ndarray:
    """Computes `probe_fn(loss, *batch)` now, although the caller is being traced."""
    with jax.ensure_compile_time_eval(), jax.default_matmul_precision("highest"):
        results = probe_fn(jax.tree_util.Partial(loss), *batch)
    if isinstance(results, jax.core.Tracer):
        raise ValueError(
            f"The loss {_get_name(loss)} closes over traced values, so its result for a "
            f"MaskedBatch cannot be checked. {_REMEDY}"
        )
    return np.asarray(results)


def _make_probe_batch(outputs: PyTree, targets: PyTree, class_count: int) -> PyTree:
    """Returns random `(outputs, targets)`, with floats in (0, 1) and integers < `class_count`."""
    rng = np.random.default_rng(0)

    def make_leaf(leaf: jax.Array) -> np.ndarray:
        shape = (len(_PROBE_MASK), *leaf.shape[1:])
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return rng.integers(class_count, size=shape).astype(leaf.dtype)
        # With equal scales, wide rows would have equal losses, and every reduction would agree.
        row_scales = rng.uniform(0.1, 1, (len(_PROBE_MASK),) + (1,) * (leaf.ndim - 1))
        values = row_scales * rng.uniform(0.1, 0.9, shape)
        return values.astype(jnp.promote_types(leaf.dtype, jnp.float32))

    return jax.tree.map(make_leaf, (outputs, targets))


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return np.allclose(actual, expected, rtol=_PROBE_TOLERANCE, atol=0)


def _get_name(loss: Loss) -> str:
    return getattr(loss, "__name__", None) or repr(loss)
