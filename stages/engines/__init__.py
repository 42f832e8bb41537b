"""The engines that hold models. `kinds.py` lists them, and `base.py` says what they can do."""
