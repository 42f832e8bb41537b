"""The engine that only predicts, and what all torch engines share."""
