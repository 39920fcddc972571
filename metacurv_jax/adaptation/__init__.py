"""The inner loop, its curvature, its parameter masks and the SHOT loss."""
