"""Checks of a cluster before a run, and verdicts on the ranks of a run."""
