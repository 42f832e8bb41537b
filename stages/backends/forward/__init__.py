"""This package has the engine that only predicts, and the base class of all torch engines."""
