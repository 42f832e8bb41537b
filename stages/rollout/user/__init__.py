"""What runs in the processes that hold the user's tools, environment and agent. `serve.py` is their main program."""
