"""Verdicts on ranks and links, for the doctor and for a run's report."""
