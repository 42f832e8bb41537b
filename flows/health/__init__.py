"""This package judges a run's learning from its stored metrics and samples."""
