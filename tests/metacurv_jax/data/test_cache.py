"""Tests of the cache of decoded datasets."""

import errno
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from metacurv_jax import data
from metacurv_jax.data.files import File
from tests.helpers import encode_png, make_images, write_bytes, write_class_directories

IMAGES = make_images(3, 2)


@pytest.fixture
def dataset_directory(tmp_path):
    return write_class_directories(tmp_path / "dataset", ("a", "b", "c"), IMAGES)


@pytest.fixture
def read_classes(tmp_path, dataset_directory):
    def read_with_cache(progress=iter):
        cache = data.Cache(tmp_path / "cache", progress)
        return data.read_folder(dataset_directory, data.ImageFormat(16, zoom=1), cache=cache)[0]

    return read_with_cache


def test_concurrent_readers_decode_once_after_an_interrupted_write(read_classes):
    decode_calls = []

    def interrupt_decoding(examples):
        yield next(iter(examples))
        raise KeyboardInterrupt

    def record_decoding(examples):
        decode_calls.append(examples)
        return examples

    with pytest.raises(KeyboardInterrupt):
        read_classes(interrupt_decoding)
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(read_classes, [record_decoding] * 4))
    assert len({classes.compute_fingerprint() for classes in results}) == 1
    assert len(decode_calls) == 1
    assert isinstance(read_classes().examples, np.memmap)


def test_modified_source_file_replaces_the_entry(tmp_path, dataset_directory, read_classes):
    original_fingerprint = read_classes().compute_fingerprint()
    write_bytes(dataset_directory / "b/0.png", encode_png(255 - IMAGES[1, 0]))
    assert read_classes().compute_fingerprint() != original_fingerprint
    assert len(list((tmp_path / "cache").rglob("*.bin"))) == 1


def test_truncated_entry_is_rebuilt(tmp_path, read_classes):
    read_classes()
    (array_path,) = (tmp_path / "cache").rglob("*.bin")
    array_path.write_bytes(b"truncated")
    assert len(read_classes().get_all_rows()) == 6


def test_entry_in_the_released_format_is_a_cache_hit(tmp_path):
    # Version 0.1.0 wrote this path and content for the arguments of `load` below.
    array_path = tmp_path / "decoded/1e97b3a5471520bb5b85/5496e872aa1da15e3f08.bin"
    write_bytes(array_path, bytes(12))
    np.savez(
        array_path.with_suffix(".npz"),
        labels=[0],
        digests=np.array([1579773843059716788], np.uint64),
        about=json.dumps({"splits": {"a": "train"}, "shape": [2, 2, 3], "dtype": "uint8"}),
    )
    classes, split_by_class = data.Cache(tmp_path).load(
        source_key=("folder", "/dataset", False),
        files=[File(("a", "0.png"), location="", size=3, change_token=7, open=None)],
        read_fn=lambda: pytest.fail("Unexpected cache miss."),
        image_format=data.ImageFormat(2, revision=1),
    )
    assert classes.examples.shape == (1, 2, 2, 3)
    assert split_by_class == {"a": "train"}


@pytest.mark.parametrize("is_modification_recorded", [False, True])
def test_zeroed_entry_is_rebuilt(tmp_path, read_classes, monkeypatch, is_modification_recorded):
    monkeypatch.setattr("metacurv_jax.data.cache._VERIFIED_ROW_COUNT", 2)
    expected = np.array(read_classes().examples)
    (array_path,) = (tmp_path / "cache").rglob("*.bin")
    damaged = expected.copy()
    # The sample of 2 examples misses example 3, so only the modification time reveals it.
    damaged[3 if is_modification_recorded else slice(None)] = 0
    array_path.write_bytes(damaged.tobytes())
    modification_time = array_path.stat().st_mtime + (60 if is_modification_recorded else -60)
    os.utime(array_path, (modification_time, modification_time))
    np.testing.assert_array_equal(read_classes().examples, expected)


def test_rebuilding_keeps_other_files_in_the_entry_directory(tmp_path, read_classes):
    read_classes()
    (array_path,) = (tmp_path / "cache").rglob("*.bin")
    user_paths = [write_bytes(array_path.parent / name, b"mine") for name in ("a.npz", "b/c.bin")]
    array_path.unlink()
    read_classes()
    assert [path.read_bytes() for path in user_paths] == [b"mine"] * 2


def test_read_only_cache_serves_hits_and_is_named_on_a_miss(
    tmp_path, dataset_directory, read_classes, monkeypatch
):
    def refuse_write(*args, **kwargs):  # File modes would not stop a test that runs as root.
        raise OSError(errno.EROFS, "Read-only file system")

    expected_fingerprint = read_classes().compute_fingerprint()
    monkeypatch.setattr("filelock.FileLock", refuse_write)
    assert read_classes().compute_fingerprint() == expected_fingerprint
    (dataset_directory / "a/0.png").unlink()
    with pytest.raises(OSError, match=re.escape(f"{tmp_path / 'cache'}: Read-only file system")):
        read_classes()


def test_full_disk_names_the_cache_and_leaves_no_partial_entry(tmp_path, read_classes, monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_sync)
    with pytest.raises(OSError, match=r"cache: No space left on device\. Set data\.cache"):
        read_classes()
    assert not list((tmp_path / "cache").rglob("*.bin"))
