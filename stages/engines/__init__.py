"""These modules say what an engine is and can do. `stages.backends` has the implementations."""
