# @package _global_
# GRPO teaches SmolVLM-256M-Instruct to count the red circles among blue ones in a picture, on two cores.
defaults:
  - override /workflow: grpo

models:
  policy: {path: HuggingFaceTB/SmolVLM-256M-Instruct}
  reward: {function: math, num_cpu: 1}
  ppo_policy: {optimizer: {lr: 1e-5}}
runtime:
  data_path: builtin:circles_train
  eval_data_path: builtin:circles_eval
  num_episode: 20
  sample_per_episode: 64
  train_micro_batch_size: 64
  generation_batch_size: 64
  eval_episode_interval: 10
  keep_best: false
data:
  processor_args: {do_image_splitting: false}  # 64 tokens for a picture, in place of 17 tiles of 64
sampling: {max_new_tokens: 4, eval_temperature: 0}
algorithm: {kl_coef: 0}
