"""The engines as one rank of the real size, on tensors that have no data. See docs/planning.md."""
