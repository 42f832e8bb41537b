"""This package holds the steps by which `conf/load.py` turns files and overrides into a `Config`."""
