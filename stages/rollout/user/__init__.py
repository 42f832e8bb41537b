"""This package runs in the processes that hold the user's tools, environment and agent. Start at `serve.py`."""
