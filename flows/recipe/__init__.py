"""This package runs several runs as one flow, in which a step takes the export of another."""
