"""This package says what to run: Hydra's YAML files, and the typed schema that holds every default."""
