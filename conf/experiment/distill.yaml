# @package _global_
# distilgpt2 learns from gpt2. docs/workflows.md first fine-tunes that teacher on reviews.
defaults:
  - override /workflow: distill

models:
  policy: {path: distilbert/distilgpt2}
  teacher: {path: openai-community/gpt2}
  ppo_policy: {optimizer: {lr: 6e-5, schedule: linear}}
runtime:
  data_path: builtin:reviews_train
  eval_data_path: builtin:reviews_eval
  num_episode: 40
  sample_per_episode: 32
  train_global_batch_size: 16
  train_micro_batch_size: 16
  eval_episode_interval: 10
  keep_best: false
sampling:
  max_new_tokens: 16
