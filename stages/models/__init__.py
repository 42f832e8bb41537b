"""A transformers model in memory: loading, heads, LoRA, packed rows and log-probabilities."""
