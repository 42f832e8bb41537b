# @package _global_
# GRPO on MBPP with Qwen2.5-1.5B-Instruct, for one GPU of 48 GB or more.
defaults:
  - override /workflow: grpo

cluster: {device: cuda}
models:
  policy: {path: Qwen/Qwen2.5-1.5B-Instruct, sglang: {memory_fraction: 0.5}}
  reward: {function: code, num_cpu: 8}
  ppo_policy: {zero_stage: 2, optimizer: {lr: 2e-6, warmup_steps: 10}}
runtime:
  data_path: google-research-datasets/mbpp:full
  eval_data_path: google-research-datasets/mbpp:full
  num_episode: 60
  sample_per_episode: 512
  train_global_batch_size: 256
  train_micro_batch_size: 16
  eval_episode_interval: 20
data:
  prompt_key: text
  prompt_template: "{prompt}\nAnswer with one block of Python. It must pass this test:\n{row.test_list.0}"
  as_chat: true
  max_prompt_tokens: 512
sandbox: {memory_mb: 512, disk_mb: 16}
sampling:
  max_new_tokens: 512
algorithm:
  kl_coef: 0.001
  loss_normalization: token
