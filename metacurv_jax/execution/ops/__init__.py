"""Convolution and pooling primitives, and their lowerings for each platform."""
