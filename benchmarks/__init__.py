"""Benchmarks of training speed and memory. They are commands to run, and are not in the wheel."""
