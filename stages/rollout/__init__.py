"""Rollouts of several turns. `conversation.py` is the core, and `adapters.py` drives it for each kind of user code."""
