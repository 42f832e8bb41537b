"""The engines that hold models. `base.py` says what they offer; `create.py` picks one."""
