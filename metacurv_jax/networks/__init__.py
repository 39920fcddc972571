"""Adapters that turn a neural network module into pure functions."""
