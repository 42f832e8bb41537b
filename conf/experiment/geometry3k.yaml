# @package _global_
# GRPO on geometry problems with diagrams, with Qwen3-VL-2B-Instruct, for one GPU of 80 GB.
defaults:
  - override /workflow: grpo

cluster: {device: cuda}
models:
  policy: {path: Qwen/Qwen3-VL-2B-Instruct, sglang: {memory_fraction: 0.5}}
  reward: {function: math, num_cpu: 4}
  ppo_policy: {zero_stage: 2, optimizer: {lr: 1e-6, warmup_steps: 10}}
runtime:
  data_path: hiyouga/geometry3k
  eval_data_path: hiyouga/geometry3k
  num_episode: 100
  sample_per_episode: 512
  train_global_batch_size: 256
  train_micro_batch_size: 16
  eval_episode_interval: 20
data:
  prompt_template: "{prompt}\nReason step by step, and put the final answer in \\boxed{}."
  processor_args: {min_pixels: 65536, max_pixels: 524288}  # from 64 to 512 tokens
  max_prompt_tokens: 1024
sampling:
  max_new_tokens: 1024
algorithm:
  kl_coef: 0.001
  loss_normalization: token
