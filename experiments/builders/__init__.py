"""Builders of the library's objects from a config."""
