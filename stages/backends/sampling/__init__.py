"""This package is the built-in generator."""
