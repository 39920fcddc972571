"""Tests against the real TFDS library, on small local datasets with the stock builders' schema."""

import io

import numpy as np
import pytest

from metacurv_jax import data
from tests.helpers import encode_png, make_images

pytestmark = pytest.mark.slow
IMAGES = make_images(4, 2)


def prepare_dataset(data_directory, name, class_names, images, file_format="array_record"):
    """Stores one image of each class in each TFDS split, and returns the versioned name."""
    tfds = pytest.importorskip("tensorflow_datasets")
    tfds.core.utils.gcs_utils._is_gcs_disabled = True

    other_features = {"note": ".", "bbox": tfds.features.BBox(2 / 16, 5 / 16, 10 / 16, 13 / 16)}

    def make_records(image_index):
        return [
            (label, {"image": io.BytesIO(encode_png(image)), "label": label, **other_features})
            for label, image in enumerate(images[:, image_index])
        ]

    features = {
        "image": tfds.features.Image(),
        "label": tfds.features.ClassLabel(names=class_names),
        "note": tfds.features.Text(),
        "bbox": tfds.features.BBoxFeature(),
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        name,
        "0.0.1",
        tfds.features.FeaturesDict(features),
        {"train": make_records(0), "test": make_records(1)},
        data_dir=data_directory,
        file_format=file_format,
        disable_shuffling=True,
    )
    return f"{name}:0.0.1"


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_custom_dataset_matches_from_arrays(tmp_path, file_format):
    name = prepare_dataset(tmp_path, "custom_dataset", list("abcd"), IMAGES, file_format)
    classes, split_by_class = data.read_tfds(name, tmp_path, data.ImageFormat(16))
    expected = data.from_arrays(IMAGES.reshape(8, 16, 16, 3), list("aabbccdd"))
    assert classes.compute_fingerprint() == expected.compute_fingerprint()
    assert list(classes.rows) == list(expected.rows)
    assert split_by_class == {}


@pytest.mark.parametrize(
    ("name", "class_names", "expected_example_count"),
    [
        ("omniglot", ["Greek_0", "Hebrew_0", "Gurmukhi_40", "Gurmukhi_41"], 8),
        ("cifar100", ["apple", "beaver", "train", "baby"], 8),
        ("caltech_birds2011", list("abcd"), 8),
        ("cars196", list("abcd"), 4),
    ],
)
def test_benchmark_has_published_splits_and_rescaled_one_bit_images(
    tmp_path, name, class_names, expected_example_count
):
    name = prepare_dataset(tmp_path, name, class_names, IMAGES[..., 0] > 128)
    classes, split_by_class = data.read_tfds(name, tmp_path, data.ImageFormat(16, grey=True))
    assert list(split_by_class.values()) == ["train", "val", "train", "test"]
    assert len(classes.examples) == expected_example_count
    assert set(np.unique(classes.examples)) == {0, 255}


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_cars_is_cropped_to_its_boxes(tmp_path, file_format):
    name = prepare_dataset(tmp_path, "cars196", list("abcd"), IMAGES, file_format)
    classes, _ = data.read_tfds(name, tmp_path, data.ImageFormat(8), crop_cars=True)
    np.testing.assert_array_equal(classes.examples, IMAGES[:, 0, 2:10, 5:13])
