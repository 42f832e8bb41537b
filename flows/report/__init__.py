"""This package shows a run: on the terminal, in trackers and in the HTML report."""
