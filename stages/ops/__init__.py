"""This package holds the built-in stages, which a workflow names by `op`."""
