"""This package makes a few rollouts of a run in one process, and shows them with their scores."""
