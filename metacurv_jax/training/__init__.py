"""The outer loop, the learner, and training and evaluation on all devices."""
