"""This package holds the training loop and what it works with. It imports neither Ray nor Prefect."""
