# @package _global_
# GRPO on school maths problems with LoRA on Qwen2.5-7B-Instruct, on one GPU of 24 GB.
# The sampler, the reference and the trainer all use one copy of the weights.
defaults:
  - gsm8k
  - _self_

cluster: {gpus_per_node: 1, gpu_memory_gb: 22, host_memory_gb: 32}  # an L4 or an A10G offers little more than 22 GiB
models:
  policy: {path: Qwen/Qwen2.5-7B-Instruct, engine: torch}
  ppo_policy: {lora: {rank: 16}, optimizer: {lr: 1e-5}}
runtime:
  sample_per_episode: 64
  train_global_batch_size: 64
  train_micro_batch_size: 4
  max_tokens_per_pass: 2048
data:
  eval_limit: 256
