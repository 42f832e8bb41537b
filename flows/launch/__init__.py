"""This package leads from a command's arguments to a running loop: a run's checks, its start and its end."""
