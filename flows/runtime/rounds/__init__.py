"""Sampling in rounds: running ahead of the trainer, long responses in instalments, and refill."""
