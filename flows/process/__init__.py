"""This package handles the current process: how it ends, its signals, its environment and its import path."""
