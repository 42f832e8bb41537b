"""These modules hold a transformers model in memory: loading, heads, LoRA, packing and log-probabilities."""
