"""Config defaults, loading and overrides, and the resolution of plug-in names."""
