"""Reward functions that were written for other systems, called as those systems call them. A file for each."""
