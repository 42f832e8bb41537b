"""Each module here holds the uses of one library's private API. tests/engines/test_internals.py fails if that moves."""
