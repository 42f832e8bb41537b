"""This package turns users' files into batches."""
