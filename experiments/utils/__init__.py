"""Utilities for file I/O, process startup, progress reporting and scoring."""
