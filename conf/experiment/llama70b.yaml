# @package _global_
# PPO with Llama-3-70B in every role, all on the same 32 GPUs. The policy is gated: set HF_TOKEN.
defaults:
  - llama8b
  - _self_
  - override /cluster: 4x8

models:
  policy:
    path: meta-llama/Meta-Llama-3-70B-Instruct
    num_gpu: 32
    tensor_model_parallel_size: 8
    sglang: {memory_fraction: 0.5}  # the weights, and 20 GiB of cache for a replica's 256 samples
  reward: {path: allenai/Llama-3.1-70B-Instruct-RM-RB2}
runtime:
  sample_per_episode: 1024
  train_global_batch_size: 256
