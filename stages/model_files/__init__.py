"""These modules handle models on disk, from a `path` setting to a folder of plain weights."""
