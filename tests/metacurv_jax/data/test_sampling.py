"""Tests of the episode sampler."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from metacurv_jax import data
from metacurv_jax.data.sampling import sample_without_replacement
from tests.helpers import KEY


def sample_tasks(sampler):
    return jax.device_get(jax.jit(jax.vmap(sampler))(jax.random.split(KEY, 600)))


def test_sampling_without_replacement_is_uniform_over_permutations():
    samples = jax.jit(sample_without_replacement, static_argnums=2)(KEY, jnp.full(6000, 4), 3)
    permutations, counts = np.unique(np.asarray(samples), axis=0, return_counts=True)
    assert list(map(tuple, permutations)) == list(itertools.permutations(range(4), 3))
    assert stats.chisquare(counts).pvalue > 0.01


@settings(max_examples=4)
@given(st.lists(st.integers(4, 9), min_size=3, max_size=6), st.integers(1, 3), st.integers(1, 2))
def test_episode_has_distinct_classes_and_examples(class_sizes, ways, shots):
    classes = make_identified_classes(class_sizes)
    support, query = sample_tasks(data.episodes(classes, ways, shots, 2))
    x, y = (np.concatenate(pair, axis=1) for pair in zip(support, query, strict=True))
    assert set(x[..., 1].ravel()) == set(range(sum(class_sizes)))
    for inputs, targets in zip(x, y, strict=True):
        class_ids, example_ids = inputs.T
        assert len(set(example_ids)) == ways * (shots + 2)
        assert len(set(zip(class_ids, targets, strict=True))) == len(set(class_ids)) == ways


def test_rotation_is_uniform_and_shared_by_the_examples_of_a_class():
    images = np.zeros((4, 2, 2), np.uint8)
    images[:, 0, 0] = 255
    tasks = sample_tasks(data.episodes(data.from_arrays(images, [0] * 4), 1, 2, 2, rotate=True))
    np.testing.assert_array_equal(tasks.support.inputs, tasks.query.inputs)
    np.testing.assert_allclose(tasks.support.inputs.mean((0, 1)), 0.25, atol=0.06)


def make_identified_classes(class_sizes):
    """Returns classes whose features are the class ID and the example ID."""
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    return data.from_arrays(np.stack([labels, np.arange(len(labels))], 1), labels)


def test_variable_episodes_are_uniform_subsets_of_the_full_episodes():
    classes = make_identified_classes([5, 6, 7, 8, 9])
    full_tasks = sample_tasks(data.episodes(classes, 4, 3, 2))
    tasks = sample_tasks(data.episodes(classes, 4, 3, 2, min_ways=2, min_shots=1))
    for (x, y, mask), (full_x, full_y) in zip(tasks, full_tasks, strict=True):
        np.testing.assert_array_equal(x, np.where(mask[..., None], full_x, 0))
        np.testing.assert_array_equal(y, np.where(mask, full_y, -1))
    shot_counts, query_counts = (batch.mask.reshape(600, 4, -1).sum(2) for batch in tasks)
    np.testing.assert_array_equal(query_counts, 2 * (shot_counts > 0))
    way_counts = (shot_counts > 0).sum(1)
    for counts, expected in ((way_counts, [2, 3, 4]), (shot_counts[shot_counts > 0], [1, 2, 3])):
        values, frequencies = np.unique(counts, return_counts=True)
        assert values.tolist() == expected and stats.chisquare(frequencies).pvalue > 0.01
    assert np.any(shot_counts[:, 0] != shot_counts[:, 1])


def test_small_classes_give_distinct_support_and_query_examples():
    class_sizes = [2, 3, 4, 5, 9]
    sampler = data.episodes(make_identified_classes(class_sizes), 1, 3, 2, allow_small_classes=True)
    support, query = sample_tasks(sampler)
    counts_by_size = set()
    for index in range(600):
        rows = [batch.inputs[index, batch.mask[index]] for batch in (support, query)]
        class_ids, example_ids = np.concatenate(rows).astype(int).T
        assert len(set(class_ids)) == 1 and len(set(example_ids)) == len(example_ids)
        counts_by_size.add((class_sizes[class_ids[0]], *map(len, rows)))
    assert counts_by_size == {(2, 1, 1), (3, 2, 1), (4, 3, 1), (5, 3, 2), (9, 3, 2)}


@pytest.mark.parametrize("options", [{}, {"allow_small_classes": True, "min_ways": 1}])
def test_jitted_and_streamed_samplers_give_the_same_episode(options):
    classes = make_identified_classes([2, 3, 5] if options else [4, 4, 5])
    expected, streamed = (
        jax.jit(data.episodes(classes, 3, 2, 2, stream=stream, **options))(KEY)
        for stream in (False, True)
    )
    chex.assert_trees_all_equal(streamed, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_ways": 3}, "min_ways must be between 1 and ways=2, got 3"),
        ({"min_shots": 0}, "min_shots must be between 1 and shots=1, got 0"),
        ({"allow_small_classes": True}, "Class '1' has 1 example, but"),
    ],
)
def test_invalid_variable_sizes_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        data.episodes(make_identified_classes([3, 1]), 2, 1, 1, **options)
