"""Command-line programs for training, evaluation, prediction, sweeps and reports."""
