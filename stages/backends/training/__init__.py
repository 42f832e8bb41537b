"""The engine that takes updates, its checkpoints and its export."""
