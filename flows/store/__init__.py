"""This package keeps the run directory, which is the truth about a run: its settings, journal and checkpoints."""
