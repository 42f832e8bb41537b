"""The run directory: its lock, settings, journal, checkpoints and logs. It is the truth about a run."""
