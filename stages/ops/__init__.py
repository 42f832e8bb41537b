"""The built-in stages, which a workflow names by `op`."""
