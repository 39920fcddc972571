"""JAX's persistent compilation cache, with a size limit and replacement of corrupt entries.

`jax_compilation_cache_max_size` is not the default limit for two reasons. Each write then scans
the whole directory under a lock that also blocks the readers in other processes. And before JAX
0.12, each write fails if any entry lacks the `-atime` file that only a limited cache creates.
Here an entry's modification time records its last use, and eviction needs no lock.
"""

import atexit
import contextlib
import functools
import logging
import os
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as jax_cache

MAX_SIZE_BYTES = 2**30
ENTRY_SUFFIX = "-cache"
# A program's name and a SHA-256 digest. Any other file in the directory is the user's.
_ENTRY_PATTERN = f"*-{'[0-9a-f]' * 64}{ENTRY_SUFFIX}"
_ACCESS_TIME_SUFFIX = "-atime"
_JAX_MIN_COMPILE_SECONDS = 1.0  # The default of jax_persistent_cache_min_compile_time_secs.

log = logging.getLogger(__name__)


def enable_cache(directory: Path) -> Path | None:
    """Caches compiled programs in `directory`. Any JAX setting of the user's takes precedence.

    Args:
        directory: The cache directory to use unless the user has set one.

    Returns:
        `directory` if this module limits its size, or None if the user has configured the cache.
    """
    _install_read_hook()
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return None
    jax.config.update("jax_compilation_cache_dir", str(directory))
    option = "jax_persistent_cache_min_compile_time_secs"
    if getattr(jax.config, option) == _JAX_MIN_COMPILE_SECONDS and option.upper() not in os.environ:
        jax.config.update(option, 0)
    if jax.config.jax_compilation_cache_max_size == -1:
        evict_entries(directory, MAX_SIZE_BYTES)  # A killed process skips the eviction at exit.
        atexit.register(evict_entries, directory, MAX_SIZE_BYTES)
        return directory
    _create_access_time_files(directory)
    return None


def evict_entries(directory: Path, max_size_bytes: int) -> None:
    """Deletes the least recently used entries until the cache fits a size limit.

    Args:
        directory: The cache directory.
        max_size_bytes: The limit on the total size of the remaining entries.
    """
    total_bytes = 0
    entries = sorted(_list_entries(directory), key=lambda entry: -entry[1].st_mtime_ns)
    for path, stat_result in entries:
        total_bytes += stat_result.st_size
        if total_bytes > max_size_bytes:
            with contextlib.suppress(OSError):  # The directory may be read-only.
                path.unlink(missing_ok=True)
                _get_access_time_path(path).unlink(missing_ok=True)


def _create_access_time_files(directory: Path) -> None:
    """Lets JAX's own eviction handle the entries that were written without it."""
    for path, stat_result in _list_entries(directory):
        with contextlib.suppress(OSError), _get_access_time_path(path).open("xb") as stream:
            stream.write(stat_result.st_mtime_ns.to_bytes(8, "little"))


def _list_entries(directory: Path) -> list[tuple[Path, os.stat_result]]:
    entries = []
    for path in directory.glob(_ENTRY_PATTERN):
        with contextlib.suppress(OSError):  # Another process may have evicted it.
            entries.append((path, path.stat()))
    return entries


def _get_access_time_path(entry: Path) -> Path:
    return entry.with_name(entry.name.removesuffix(ENTRY_SUFFIX) + _ACCESS_TIME_SUFFIX)


@functools.cache
def _install_read_hook() -> None:
    """Wraps JAX's private reader, since no public interface reports the key of a failed read.

    JAX never overwrites an entry. Deleting a corrupt one turns the read into a miss, after which
    JAX compiles the program and writes the entry again.
    """
    read_entry = getattr(jax_cache, "get_executable_and_time", None)
    if read_entry is None:  # A later JAX may rename it, which must not stop the commands.
        return

    def read_or_delete_entry(cache_key: str, *args: Any, **kwargs: Any) -> Any:
        path = Path(jax.config.jax_compilation_cache_dir or "") / f"{cache_key}{ENTRY_SUFFIX}"
        try:
            result = read_entry(cache_key, *args, **kwargs)
        except FileNotFoundError:  # Another process evicted the entry during the read.
            return None, None
        except Exception as error:  # Decompression and deserialization raise many types.
            is_corrupt = not isinstance(error, OSError) and path.parent.is_dir()
            if not is_corrupt or jax.config.jax_raise_persistent_cache_errors:
                raise
            path.unlink(missing_ok=True)
            log.warning("Replacing the corrupt compilation cache entry %s.", path)
            return None, None
        with contextlib.suppress(OSError):  # A miss, or a remote or read-only directory.
            os.utime(path)
        return result

    jax_cache.get_executable_and_time = read_or_delete_entry
