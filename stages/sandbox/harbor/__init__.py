"""Tasks in Harbor's layout: an agent works in one sandbox, and its files are tested in another."""
