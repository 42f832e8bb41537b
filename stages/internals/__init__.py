"""Each library's private or undocumented API, in one file. tests/engines/test_internals.py fails when it moves."""
