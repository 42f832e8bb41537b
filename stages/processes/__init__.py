"""This package runs users' code in other processes, which end with their owner. `session.py` has the protocol."""
