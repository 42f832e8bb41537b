"""The search looks for the fastest layout that fits, and for fixes to one that does not."""
