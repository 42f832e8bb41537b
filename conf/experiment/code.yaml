# @package _global_
# GRPO teaches SmolLM2-135M-Instruct to write small functions that pass their tests in a sandbox, on two cores.
defaults:
  - override /workflow: grpo

workflow: {samples_per_prompt: 4}
models:
  policy: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
  reward: {function: code, num_cpu: 2}
  ppo_policy: {optimizer: {lr: 1e-5}}
runtime:
  data_path: builtin:code_train
  eval_data_path: builtin:code_eval
  num_episode: 16
  sample_per_episode: 32
  train_micro_batch_size: 16
  generation_batch_size: 64
  eval_episode_interval: 16
  keep_best: false
sampling: {max_new_tokens: 96}
sandbox: {timeout_s: 1, memory_mb: 256, disk_mb: 16}
algorithm: {kl_coef: 0}
