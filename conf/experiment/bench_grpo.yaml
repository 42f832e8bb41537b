# @package _global_
# The GRPO workload of `make bench`: SmolLM2-135M, 4 prompts of 8 samples, up to 48 tokens, one optimizer step.
defaults:
  - override /workflow: grpo

models:
  policy: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: fp32}
  reference: {dtype: fp32}
  reward: {function: math, num_cpu: 1}
  ppo_policy: {dtype: fp32, optimizer: {lr: 1e-6}}
runtime:
  data_path: builtin:bench_sums
  num_episode: 6
  sample_per_episode: 32
  train_micro_batch_size: 16
sampling:
  max_new_tokens: 48
data:
  max_prompt_tokens: 128
