"""The backends implement the protocols of `stages.engines.base` on torch, DeepSpeed and SGLang."""
