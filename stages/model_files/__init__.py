"""Models as they are stored: from a `path` to a folder of plain weights."""
