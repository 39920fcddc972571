"""Random image transformations that run inside the compiled step."""
