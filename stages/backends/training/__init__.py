"""This package has the engine that trains, with its checkpoints and its export."""
