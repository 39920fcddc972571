"""Loads the dataset that a config's `data` keys describe, and builds its samplers."""

from experiments.builders.datasets.base import Dataset
from experiments.builders.datasets.loaders import load_dataset
from experiments.builders.datasets.plugin import RegressionData

__all__ = ["Dataset", "RegressionData", "load_dataset"]
