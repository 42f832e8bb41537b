"""From a command's arguments to a running loop: the checks before a run, its start and its end."""
