"""This package runs one rank of a worker group."""
