"""This package names, stores and preprocesses images, without torch. Start at `references.py`."""
