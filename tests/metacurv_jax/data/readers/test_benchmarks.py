"""Tests that each file layout of a benchmark gives the same examples and splits."""

import json
import pickle
from functools import partial

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from experiments.builders.datasets import load_dataset
from experiments.builders.evaluation_data import load_test_dataset
from experiments.configuration.loading import load_config
from metacurv_jax import data
from tests.helpers import encode_png, make_images, write_bytes, write_class_directories

SPLITS = ("train", "val", "test")
# One class of each published split, in the order of `SPLITS`.
CLASS_NAMES = {
    "miniimagenet": ("n01532829", "n01855672", "n01930112"),
    "tieredimagenet": ("n01530575", "n02099267", "n01440764"),
    "cifar_fs": ("train", "beaver", "baby"),
    "fc100": ("apple", "bear", "baby"),
    "cub": ("001.Black_footed_Albatross", "002.Laysan_Albatross", "004.Groove_billed_Ani"),
    "cars": ("AM General Hummer SUV 2000", "Acura RL Sedan 2012", "Acura TL Type-S 2008"),
}
IMAGES = make_images(3, 4, size=32)


def write_pickle(path, value):
    write_bytes(path, pickle.dumps(value, protocol=2))


def write_pngs(directory, prefix, images):
    """Returns the names of the written files."""
    return [
        write_bytes(directory / f"{prefix}{index}.png", encode_png(image)).name
        for index, image in enumerate(images)
    ]


def iterate_splits(class_names):
    return zip(SPLITS, class_names, IMAGES, strict=True)


def write_ren_pickles(root, class_names):
    for split, class_name, images in iterate_splits(class_names):
        path = root / f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl"
        write_pickle(path, {"image_data": images, "class_dict": {class_name: [3, 1, 2, 0]}})


def write_labeled_pickles(root, class_names, template):
    for label, (split, _, images) in enumerate(iterate_splits(class_names)):
        file_name = template.format(split).replace("split_train", "split_train_phase_train")
        write_pickle(root / file_name, {"data": images, "labels": [label] * 4})
    ignored_path = root / "miniImageNet_category_split_train_phase_test.pickle"
    write_pickle(ignored_path, {"data": 255 - IMAGES[0], "labels": [0] * 4})


def write_csv_manifests(root, class_names):
    for split, class_name, images in iterate_splits(class_names):
        rows = [f"{name},{class_name}" for name in write_pngs(root / "images", class_name, images)]
        write_bytes(root / f"{split}.csv", "\r\n".join(["\ufefffilename,label", *rows]).encode())


def write_json_manifests(root, class_names):
    write_class_directories(root / "images", class_names, IMAGES)
    for label, split in enumerate(("base", "val", "novel")):
        paths = [f"/other_machine/images/{class_names[label]}/{index}.png" for index in range(4)]
        manifest = {"label_names": class_names, "image_names": paths, "image_labels": [label] * 4}
        write_bytes(root / f"{split}.json", json.dumps(manifest).encode())


def write_hdf5_arrays(root, class_names, dtype):
    for split, class_name, images in iterate_splits(class_names):
        with h5py.File(root / f"{split}_data.hdf5", "w") as file:
            file[f"datasets/{class_name}"] = images.astype(dtype)


def write_hdf5_pngs(root, class_names):
    for split, class_name, images in iterate_splits(class_names):
        with h5py.File(root / f"{split}_data.hdf5", "w") as file:
            dataset = file.create_dataset(f"datasets/{class_name}", (4,), h5py.vlen_dtype(np.uint8))
            for index, image in enumerate(images):
                dataset[index] = np.frombuffer(encode_png(image), np.uint8)


def write_cifar_hdf5(root, class_names):
    with h5py.File(root / "data.hdf5", "w") as file:
        for _, class_name, images in iterate_splits(class_names):
            file[f"superclass/{class_name}"] = images


def write_tiered_pngs(root, class_names):
    for split, _, images in iterate_splits(class_names):
        encoded_images = [np.frombuffer(encode_png(image), np.uint8)[:, None] for image in images]
        write_pickle(root / f"{split}_images_png.pkl", encoded_images)
        write_pickle(root / f"{split}_labels.pkl", {"label_specific": np.zeros(4, np.int32)})


def write_tiered_bgr_arrays(root, class_names):
    for split, _, images in iterate_splits(class_names):
        np.savez(root / f"{split}_images.npz", images=images[..., ::-1])
        write_pickle(root / f"{split}_labels.pkl", {"labels": [7] * 4})


def write_cifar_pickles(root, class_names):
    directory = root / "cifar-100-python"
    write_pickle(directory / "meta", {"fine_label_names": list(class_names)})
    for file_name, images in (("train", IMAGES[:, :2]), ("test", IMAGES[:, 2:])):
        rows = images.transpose(0, 1, 4, 2, 3).reshape(6, -1)
        write_pickle(directory / file_name, {"data": rows, "fine_labels": [0, 0, 1, 1, 2, 2]})


def write_split_directories_with_duplicates(root, class_names):
    write_class_directories(root / "train", class_names, IMAGES[:, :2])
    write_class_directories(root / "test", class_names, IMAGES[:, 2:])
    write_class_directories(root / "processed", class_names, IMAGES[:, :2])


def write_tadam_arrays(root, class_names):
    for label, (split, _, images) in enumerate(iterate_splits(class_names)):
        np.savez(root / f"few-shot-{split}.npz", features=images, targets=[label] * 4)


def write_cars_devkit(root, class_names, box=(3, 10, 19, 26)):
    annotations = [
        (*box, class_id, file_name)
        for class_id, images in zip((1, 2, 4), IMAGES, strict=True)
        for file_name in write_pngs(root / "cars_train", class_id, images)
    ]
    dtype = [(field, object) for field in ("x1", "y1", "x2", "y2", "class", "fname")]
    all_class_names = np.array([*class_names[:2], "", class_names[2]], object)
    (root / "devkit").mkdir()
    savemat(root / "devkit/cars_train_annos.mat", {"annotations": np.array(annotations, dtype)})
    savemat(root / "devkit/cars_meta.mat", {"class_names": all_class_names})


@pytest.mark.parametrize(
    ("benchmark", "write_layout"),
    [
        ("miniimagenet", write_ren_pickles),
        ("miniimagenet", write_csv_manifests),
        (
            "miniimagenet",
            partial(write_labeled_pickles, template="miniImageNet_category_split_{}.pickle"),
        ),
        ("miniimagenet", partial(write_hdf5_arrays, dtype=np.uint8)),
        ("tieredimagenet", write_tiered_pngs),
        ("tieredimagenet", write_tiered_bgr_arrays),
        ("tieredimagenet", write_hdf5_pngs),
        ("cifar_fs", write_cifar_pickles),
        ("cifar_fs", write_split_directories_with_duplicates),
        ("cifar_fs", partial(write_labeled_pickles, template="CIFAR_FS_{}.pickle")),
        ("fc100", write_tadam_arrays),
        ("fc100", write_cifar_hdf5),
        ("cub", write_json_manifests),
        ("cub", write_hdf5_pngs),
        ("cars", write_cars_devkit),
        ("cars", partial(write_hdf5_arrays, dtype=np.float32)),
    ],
)
def test_layout_matches_class_directories(tmp_path, benchmark, write_layout):
    class_names = CLASS_NAMES[benchmark]
    (tmp_path / "layout").mkdir()
    write_layout(tmp_path / "layout", class_names)
    write_class_directories(tmp_path / "reference", class_names, IMAGES)
    actual_splits = data.load_benchmark(benchmark, tmp_path / "layout", size=32)
    expected_splits = data.load_benchmark(benchmark, tmp_path / "reference", size=32)
    for actual, expected, class_name, images in zip(
        actual_splits, expected_splits, class_names, IMAGES, strict=True
    ):
        assert list(expected.rows) == [class_name]
        assert len(actual.rows) == 1
        examples = expected.examples[expected.get_all_rows()]
        np.testing.assert_array_equal(actual.examples[actual.get_all_rows()], examples)
        if benchmark != "cub":  # CUB images are center-cropped.
            np.testing.assert_array_equal(np.unique(examples, axis=0), np.unique(images, axis=0))


def load_cars_test_images(root, name, caplog):
    caplog.clear()
    caplog.set_level("INFO", "metacurv_jax")
    classes = load_dataset(load_config(name, {"data.path": str(root), "data.size": 16})).splits.test
    return np.unique(classes.examples[classes.get_all_rows()], axis=0)


def test_shot_variants_crop_cars_if_the_files_have_boxes(tmp_path, caplog):
    write_cars_devkit(tmp_path / "boxes", CLASS_NAMES["cars"])
    write_class_directories(tmp_path / "directories", CLASS_NAMES["cars"], IMAGES)
    whole_images = load_cars_test_images(tmp_path / "directories", "cars:maml", caplog)
    assert "has no bounding boxes" in caplog.text
    for _ in range(2):  # The second pass reads the cache.
        cropped_images = load_cars_test_images(tmp_path / "boxes", "cars:maml", caplog)
        assert "cropped to the devkit's bounding boxes" in caplog.text
        np.testing.assert_array_equal(cropped_images, np.unique(IMAGES[2, :, 10:26, 3:19], axis=0))
        default_images = load_cars_test_images(tmp_path / "boxes", "cars", caplog)
        assert "bounding boxes" not in caplog.text
        np.testing.assert_array_equal(default_images, whole_images)


@pytest.mark.parametrize("box", [(3, 10, 190, 260), (3, 10, 3, 26)])
def test_box_that_does_not_fit_its_image_is_rejected(tmp_path, box):
    write_cars_devkit(tmp_path, CLASS_NAMES["cars"], box)
    with pytest.raises(ValueError, match=r"10\.png: its bounding box .* not within its 32×32"):
        data.load_benchmark("cars", tmp_path, crop_cars=True)


def test_leo_embeddings_are_normalized(tmp_path):
    for label, split in enumerate(SPLITS):
        keys = np.array([f"7-n0{label}-n0{label}_{index}.JPEG".encode() for index in range(2)])
        embeddings = np.array([[3.0, 4.0, 0], [0, 1, label + 1]]) * [label + 1, 1, 1]
        write_pickle(tmp_path / f"{split}_embeddings.pkl", {"keys": keys, "embeddings": embeddings})
    classes = data.load_benchmark("leo_embeddings", tmp_path).train
    np.testing.assert_allclose(classes.examples[classes.rows["n00"].min()], [0.6, 0.8, 0])


def test_segmentation_masks_are_ignored(tmp_path):
    write_class_directories(tmp_path / "images", CLASS_NAMES["cub"], IMAGES)
    write_class_directories(tmp_path / "segmentations", CLASS_NAMES["cub"], IMAGES // 128)
    assert len(data.load_benchmark("cub", tmp_path).train.examples) == 12


def test_differing_copies_of_a_dataset_are_rejected(tmp_path):
    write_class_directories(tmp_path / "images", CLASS_NAMES["cub"], IMAGES)
    write_class_directories(tmp_path / "resized", CLASS_NAMES["cub"], IMAGES[:, :, ::2, ::2])
    with pytest.raises(ValueError, match="different copies"):
        data.load_benchmark("cub", tmp_path)


def test_cross_imagenet_evaluation_requires_wordnet_ids(tmp_path):
    write_tiered_pngs(tmp_path, CLASS_NAMES["tieredimagenet"])  # This layout has no class names.
    overrides = {"eval.data.name": "tieredimagenet", "eval.data.path": str(tmp_path)}
    data_record = {
        "inputs": {"kind": "images", "shape": [32, 32, 3], "form": [32, None, False, False]},
        "seen": [],
        "classes": {"train": ["n01532829"], "val": []},
    }
    with pytest.raises(ValueError, match="share classes"):
        load_test_dataset(load_config("miniimagenet", overrides), data_record)


def test_copies_are_dropped_from_a_benchmark_except_at_revision_1(tmp_path):
    write_class_directories(tmp_path, CLASS_NAMES["cifar_fs"], IMAGES[:, [0, 1, 2, 2]])
    for revision, expected_count in ((1, 4), (2, 3)):
        splits = data.load_benchmark("cifar_fs", tmp_path, revision=revision)
        assert [len(classes.get_all_rows()) for classes in splits] == [expected_count] * 3
