"""The persistent compilation cache. JAX initializes it once, so each launch is a new process."""

import json
import os

import pytest

from experiments.utils.compilation_cache import evict_entries
from tests.helpers import run_python, write_bytes

LAUNCH_SCRIPT = """
import json, pathlib, sys
import jax, numpy
from experiments.utils import compilation_cache

compilation_cache.MAX_SIZE_BYTES = int(sys.argv[2])
compilation_cache.enable_cache(pathlib.Path(sys.argv[1]))
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
outputs = [int(jax.jit(lambda x: x * n)(numpy.int32(2))) for n in range(2, 6)]
assert outputs == [4, 6, 8, 10]
print(json.dumps(events.count("/jax/compilation_cache/cache_hits")))
"""
PROGRAM_COUNT = 4
DIGEST = "0f" * 32


def launch_with_cache(directory, max_size_bytes=2**30, **environment):
    """Returns the number of cache hits, and standard error."""
    output, errors = run_python("-c", LAUNCH_SCRIPT, directory, max_size_bytes, **environment)
    return json.loads(output), errors


def write_entry(path, size, modification_time):
    os.utime(write_bytes(path, bytes(size)), (modification_time, modification_time))
    return path


def test_corrupt_entries_are_replaced(tmp_path):
    assert launch_with_cache(tmp_path)[0] == 0
    truncated, empty, altered, _ = tmp_path.glob("*-cache")
    truncated.write_bytes(truncated.read_bytes()[:100])
    empty.write_bytes(b"")
    altered.write_bytes(bytes(8) + altered.read_bytes()[8:])
    hit_count, errors = launch_with_cache(tmp_path)
    assert hit_count == 1 and errors.count("Replacing the corrupt") == 3
    hit_count, errors = launch_with_cache(tmp_path)
    assert hit_count == PROGRAM_COUNT and "cache" not in errors


@pytest.mark.slow
def test_size_limit_evicts_unused_entries_and_keeps_recently_read_entries(tmp_path):
    launch_with_cache(tmp_path)
    entries = set(tmp_path.iterdir())
    total_bytes = sum(path.stat().st_size for path in entries)
    for path in entries:
        os.utime(path, (1, 1))
    unused = write_entry(tmp_path / f"unused-{DIGEST}-cache", total_bytes, 2)
    assert launch_with_cache(tmp_path)[0] == PROGRAM_COUNT and unused.exists()
    assert launch_with_cache(tmp_path, total_bytes)[0] == PROGRAM_COUNT
    assert set(tmp_path.iterdir()) == entries


def test_size_limit_applies_to_new_entries_at_exit(tmp_path):
    launch_with_cache(tmp_path / "xla", max_size_bytes=1)
    assert list((tmp_path / "xla").iterdir()) == []


def test_eviction_deletes_only_the_oldest_entries(tmp_path):
    paths = [
        write_entry(tmp_path / f"{name}-{DIGEST}-{suffix}", 10, index)
        for index, (name, suffix) in enumerate(
            [("b", "atime"), ("b", "cache"), ("c", "cache"), ("a", "cache")]
        )
    ]
    user_paths = [write_entry(tmp_path / name, 100, 0) for name in ("notes.txt", "my-cache")]
    evict_entries(tmp_path, 20)
    assert set(tmp_path.iterdir()) == {*paths[2:], *user_paths}


def test_user_size_limit_works_with_entries_that_lack_access_times(tmp_path):
    oversized = write_entry(tmp_path / f"old-{DIGEST}-cache", 10**6, 1)
    _, errors = launch_with_cache(tmp_path, 1, JAX_COMPILATION_CACHE_MAX_SIZE=str(10**6))
    assert "cache" not in errors and not oversized.exists()
    assert len(list(tmp_path.glob("*-cache"))) == PROGRAM_COUNT


def test_user_directory_is_used_and_not_evicted(tmp_path):
    entry = write_entry(tmp_path / "user" / f"old-{DIGEST}-cache", 10, 1)
    launch_with_cache(tmp_path / "xla", 1, JAX_COMPILATION_CACHE_DIR=str(entry.parent))
    assert entry.exists() and not (tmp_path / "xla").exists()


def test_user_min_compile_time_is_kept(tmp_path):
    launch_with_cache(tmp_path, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="1000")
    assert list(tmp_path.iterdir()) == []
