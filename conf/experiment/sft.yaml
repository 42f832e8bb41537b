# @package _global_
# distilgpt2 learns the kind side of made-up review pairs.
defaults:
  - override /workflow: sft

models:
  policy: {path: distilbert/distilgpt2, optimizer: {lr: 5e-5}}
runtime:
  data_path: builtin:review_pairs_train
  eval_data_path: builtin:review_pairs_eval
  num_episode: 12
  sample_per_episode: 32
  train_global_batch_size: 16
  eval_episode_interval: 6
  keep_best: false
