"""This package checks a cluster's devices and network before a run."""
