"""The built-in reward `code` runs a response against the tests of its row, in sandboxes."""
