"""The on-disk format of a work directory: run records, checkpoints and metrics."""
