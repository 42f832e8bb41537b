# @package _global_
# SmolLM2-135M learns to show its working as an equation, rewarded by a rule.
defaults:
  - override /workflow: grpo

models:
  policy: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
  reward: {function: format, num_cpu: 1, call: {args: {pattern: '\d *[-+*/x] *\$?\d+ *= *\$?\d'}}}
  ppo_policy: {optimizer: {lr: 2e-5}}
runtime:
  data_path: builtin:bench_sums
  num_episode: 12
  sample_per_episode: 32
  train_micro_batch_size: 16
  keep_best: false
sampling:
  max_new_tokens: 48
