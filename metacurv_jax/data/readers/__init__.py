"""One reader for each file format or dataset layout."""
