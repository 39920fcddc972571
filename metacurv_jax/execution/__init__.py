"""Faster implementations of the same computation, and the options that select them."""
