"""This package takes a run's settings from ChatLearn's configuration files."""
