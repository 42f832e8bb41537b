"""This package samples in rounds: for running ahead of the trainer, partial rollouts and dynamic sampling."""
