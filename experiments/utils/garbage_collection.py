"""Garbage collector settings for the commands. The library never changes them.

Importing JAX and tracing allocate millions of long-lived objects, which Python's default thresholds
make the collector traverse repeatedly. This module must import nothing slow.
"""

import atexit
import gc

_YOUNG_GENERATION_THRESHOLD = 200_000  # Python's default is at most 2,000 allocations.


def reduce_collection_frequency() -> None:
    """Makes collections rare, and skips those at exit. Call it before importing JAX."""
    gc.set_threshold(_YOUNG_GENERATION_THRESHOLD)
    atexit.register(gc.freeze)
