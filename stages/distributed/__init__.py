"""These modules spread a model over ranks, and move its weights: process groups, parallelism, transfer and offload."""
