"""Process groups, ZeRO, tensor parallelism, weight transfer and offload."""
