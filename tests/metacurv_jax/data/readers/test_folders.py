"""Tests of reading images from class directories and zip archives."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from metacurv_jax import data
from metacurv_jax.data.readers.folders import read_labeled_images
from tests.helpers import encode_png, make_images, write_bytes, write_class_directories

IMAGE_FORMAT = data.ImageFormat(16, zoom=1)
IMAGES = make_images(3, 2)
CLASS_NAMES = ("train", "café au lait", "b")


def test_metadata_files_parent_directories_and_zipping_do_not_change_the_classes(tmp_path):
    reference_root = write_class_directories(tmp_path / "reference", CLASS_NAMES, IMAGES)
    expected, _ = data.read_folder(reference_root, IMAGE_FORMAT)
    nfd_names = ("train", "cafe\u0301 au lait", "b")
    root = write_class_directories(tmp_path / "parent/My dataset", nfd_names, IMAGES)
    (root / "b/0.png").rename(root / "b/IMG 1.PNG")
    for name in (".DS_Store", "b/._1.png", "../__MACOSX/b/1.png", "notes.txt", "b/Thumbs.db"):
        write_bytes(root / name, b"not an image")
    for path in (root, root.parent, shutil.make_archive(tmp_path / "dataset", "zip", root.parent)):
        classes, split_by_class = data.read_folder(path, IMAGE_FORMAT)
        assert classes.compute_fingerprint() == expected.compute_fingerprint()
        assert set(classes.rows) == set(CLASS_NAMES)
        assert split_by_class == {}


def test_unlabeled_images_in_a_split_directory_are_rejected(tmp_path):
    write_class_directories(tmp_path, ("train/a", "train/b", "test"), IMAGES)
    with pytest.raises(ValueError, match=r"test/0\.png has no class"):
        data.read_folder(tmp_path, IMAGE_FORMAT)


def test_zip_member_names_without_the_utf8_flag_are_decoded_as_utf8(tmp_path):
    root = write_class_directories(tmp_path / "dataset", ("a", "cafXX", "b"), IMAGES)
    archive_path = Path(shutil.make_archive(root, "zip", root))
    # Patching the bytes leaves the flag unset, as in an archive from macOS.
    archive_path.write_bytes(archive_path.read_bytes().replace(b"cafXX", "café".encode()))
    assert set(data.read_folder(archive_path, IMAGE_FORMAT)[0].rows) == {"a", "café", "b"}


def test_split_directories_assign_disjoint_splits_unless_pooled(tmp_path):
    write_class_directories(tmp_path, ("Train/a", "validation/b", "test/c"), IMAGES)
    assert data.read_folder(tmp_path, IMAGE_FORMAT)[1] == {"a": "train", "b": "val", "c": "test"}
    write_class_directories(tmp_path, ["test/a"], make_images(1, 1, seed=1))
    with pytest.raises(ValueError, match="'a' is in both train and test"):
        data.read_folder(tmp_path, IMAGE_FORMAT)
    assert len(data.read_folder(tmp_path, IMAGE_FORMAT, pool=True)[0].rows["a"]) == 3


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    "make_content",
    [
        pytest.param(lambda: b"", id="empty"),
        pytest.param(lambda: encode_png(IMAGES[0, 0])[:200], id="truncated"),
        pytest.param(lambda: encode_png(np.zeros((10_000, 10_000), bool)), id="oversized"),
    ],
)
def test_error_for_an_unreadable_image_reports_its_path(tmp_path, make_content):
    write_class_directories(tmp_path, CLASS_NAMES, IMAGES)
    write_bytes(tmp_path / "b/invalid.png", make_content())
    with pytest.raises(ValueError, match=r"Cannot read .*invalid\.png"):
        data.read_folder(tmp_path, IMAGE_FORMAT)


def get_class_sizes(root, image_format=IMAGE_FORMAT, **options):
    classes, _ = data.read_folder(root, image_format, **options)
    return {name: len(rows) for name, rows in classes.rows.items()}


@pytest.mark.parametrize(
    ("name", "file_format"),
    [("x.ppm", "ppm"), ("x.JP2", "jpeg2000"), ("IMG_1", "png"), ("x.png_large", "png")],
)
def test_image_with_an_uncommon_or_missing_suffix_is_read(tmp_path, name, file_format, caplog):
    write_class_directories(tmp_path, "ab", IMAGES[:2])
    Image.fromarray(IMAGES[2, 0]).save(tmp_path / "b" / name, file_format)
    np.testing.assert_array_equal(read_labeled_images(tmp_path, IMAGE_FORMAT)[0][-1], IMAGES[2, 0])
    assert get_class_sizes(tmp_path) == {"a": 2, "b": 3}
    assert get_class_sizes(tmp_path, IMAGE_FORMAT._replace(revision=1)) == {"a": 2, "b": 2}
    assert "Skipped 1 images" in caplog.text


@pytest.mark.parametrize("name", ["x.HEIC", "x.cr2", "x.dng", "x.jxl", "x.svg", "x.dcm"])
def test_unsupported_image_format_is_named_in_an_error(tmp_path, name):
    write_class_directories(tmp_path, "abc", IMAGES)
    write_bytes(tmp_path / "b" / name, b"content")
    with pytest.raises(ValueError, match=f"b/{name}: its image format is not supported"):
        data.read_folder(tmp_path, IMAGE_FORMAT)


def test_dangling_link_is_an_error_only_if_it_is_an_image(tmp_path):
    write_class_directories(tmp_path, "abc", IMAGES)
    for name, target in {"notes.md": "missing", "a/latest": "missing", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    assert get_class_sizes(tmp_path) == dict.fromkeys("abc", 2)
    (tmp_path / "a/lost.png").symlink_to("missing")
    with pytest.raises(ValueError, match=r"Cannot read .*a/lost\.png"):
        data.read_folder(tmp_path, IMAGE_FORMAT)


@pytest.mark.parametrize(
    ("directories", "message", "revision_1_sizes"),
    [
        (("birds/owl", "birds/jay", "oak"), "'birds/jay' and 'birds/owl'", {"birds": 4, "oak": 2}),
        (("birds", "birds/jay", "oak"), "'birds' and 'birds/jay'", {"birds": 4, "oak": 2}),
        (("Oak", "oak", "elm"), "'Oak' and 'oak' differ only", {"Oak": 2, "oak": 2, "elm": 2}),
    ],
)
def test_ambiguous_class_directories_are_refused_except_for_stored_runs(
    tmp_path, caplog, directories, message, revision_1_sizes
):
    write_class_directories(tmp_path, directories, IMAGES)
    for read in (data.read_folder, read_labeled_images):
        with pytest.raises(ValueError, match=f"In {tmp_path}, .*{message}"):
            read(tmp_path, IMAGE_FORMAT)
    assert get_class_sizes(tmp_path, IMAGE_FORMAT._replace(revision=1)) == revision_1_sizes
    assert "scores may be wrong" in caplog.text


def test_unambiguous_nested_directories_belong_to_their_class(tmp_path):
    write_class_directories(tmp_path, ("oak/images", "elm/train", "elm/test"), IMAGES)
    assert get_class_sizes(tmp_path) == {"oak": 2, "elm": 4}


def test_case_variants_in_different_splits_are_one_class(tmp_path):
    write_class_directories(tmp_path, ("Train/Oak", "Val/elm", "test/oak"), IMAGES)
    with pytest.raises(ValueError, match="'Oak' is in both train and test"):
        data.read_folder(tmp_path, IMAGE_FORMAT)
    assert get_class_sizes(tmp_path, pool=True) == {"Oak": 4, "elm": 2}


def test_latin_1_directory_names_are_read(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    root = write_class_directories(tmp_path / name, (name, "b", "c"), IMAGES)
    cache = data.Cache(tmp_path / f"{name} cache")
    assert get_class_sizes(root, cache=cache) == dict.fromkeys((name, "b", "c"), 2)


def test_copies_do_not_change_a_support_set(tmp_path):
    write_class_directories(tmp_path, "abc", IMAGES)
    Image.fromarray(IMAGES[1, 1]).save(tmp_path / "b/1 - Copy.bmp")
    images, labels = read_labeled_images(tmp_path, IMAGE_FORMAT)
    np.testing.assert_array_equal(images, IMAGES.reshape(6, 16, 16, 3))
    assert labels == list("aabbcc")
