"""This package does each kind of planned step."""
