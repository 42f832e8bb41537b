"""One rank of a worker group."""
