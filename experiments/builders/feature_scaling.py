"""Chooses the scales of feature vectors from the training split.

One scale for all features preserves the geometry of an embedding, and lets one rate suit every
encoder. Features in mixed units need a scale each. The labels decide which of the two applies.
"""

import logging

import numpy as np
import scipy  # It imports `scipy.special`, which is slow, on first access.

from metacurv_jax.data import Classes

log = logging.getLogger(__name__)

_TRIPLET_COUNT = 4096
_TRIPLETS_PER_BLOCK = 128
# Separate scales must remove this fraction of the errors, and more than chance would.
_MIN_ERROR_REDUCTION = 0.2
_MIN_STANDARD_ERRORS = 3
_SIGNIFICANCE_LEVEL = 1e-4
# A feature that deviates in a smaller fraction of the examples is nearly constant.
_MIN_VARYING_FRACTION = 0.05


def fit_scales(classes: Classes, *, allow_separate: bool = True) -> tuple[float, ...]:
    """Computes the divisors that give the centered vectors a total variance of 1.

    Args:
        classes: The training split.
        allow_separate: Whether each feature may get its own scale. It does only if that clearly
            improves nearest-neighbor classification.

    Returns:
        One scale for all features, or one for each.
    """
    examples = classes.examples[classes.get_all_rows()]
    vectors = examples.reshape(len(examples), -1)
    variances = vectors.var(axis=0, dtype=float)
    class_sizes = np.array([len(rows) for rows in classes.rows.values()])
    if allow_separate and 1 < len(class_sizes) < len(vectors):
        scales = _compute_separate_scales(vectors, class_sizes, variances)
        if scales is not None and _improves_neighbors(vectors, class_sizes, scales):
            log.info("The features have mixed units, so each gets its own scale.")
            return tuple((scales * np.sqrt((variances / scales**2).sum())).tolist())
    return (float(np.sqrt(variances.sum()) or 1.0),)


def _compute_separate_scales(
    vectors: np.ndarray, class_sizes: np.ndarray, variances: np.ndarray
) -> np.ndarray | None:
    """Returns the standard deviations, but amplifies neither noise nor a near-constant feature."""
    example_count, class_count = len(vectors), len(class_sizes)
    class_vectors = np.split(vectors, np.cumsum(class_sizes)[:-1])
    within_variances = (
        sum(len(x) * x.var(axis=0, dtype=float) for x in class_vectors) / example_count
    )
    # This is the F-test of a one-way analysis of variance.
    degrees = class_count - 1, example_count - class_count
    min_ratio = scipy.special.fdtri(*degrees, 1 - _SIGNIFICANCE_LEVEL) * degrees[0] / degrees[1]
    is_informative = variances - within_variances > min_ratio * within_variances
    is_informative &= (vectors != np.median(vectors, axis=0)).mean(axis=0) >= _MIN_VARYING_FRACTION
    if not is_informative.any():
        return None
    deviations = np.sqrt(variances)
    typical_deviation = np.median(deviations[is_informative])
    return np.where(is_informative, deviations, np.maximum(deviations, typical_deviation))


def _improves_neighbors(vectors: np.ndarray, class_sizes: np.ndarray, scales: np.ndarray) -> bool:
    """Counts how often an example is nearer to one of another class than to one of its own."""
    # RandomState's stream is frozen, so a resumed run makes the same choice in any NumPy version.
    generator, offsets = np.random.RandomState(0), np.cumsum(class_sizes) - class_sizes
    class_indices = generator.choice(np.flatnonzero(class_sizes > 1), _TRIPLET_COUNT)
    starts, sizes = offsets[class_indices], class_sizes[class_indices]
    anchors = generator.randint(sizes)
    positives = (anchors + generator.randint(1, sizes)) % sizes
    negatives = (sizes + generator.randint(len(vectors) - sizes) + starts) % len(vectors)
    triplets = np.stack([starts + anchors, starts + positives, negatives])
    weights, error_counts = np.stack([np.ones_like(scales), scales**-2], axis=1), np.zeros(2)
    for block in np.split(triplets, _TRIPLET_COUNT // _TRIPLETS_PER_BLOCK, axis=1):
        anchor, positive, negative = vectors[block].astype(float)
        error_counts += (((anchor - positive) ** 2 - (anchor - negative) ** 2) @ weights > 0).sum(0)
    shared_count, separate_count = error_counts.tolist()
    return shared_count - separate_count > max(
        _MIN_ERROR_REDUCTION * shared_count,
        _MIN_STANDARD_ERRORS * (shared_count + separate_count) ** 0.5,
    )
