# @package _global_
# The demo: distilgpt2 learns to write kind reviews, judged by a classifier with another tokenizer.
models:
  policy: {path: distilbert/distilgpt2}
  reward: {path: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
  ppo_policy: {optimizer: {lr: 5e-5}}
  ppo_value: {optimizer: {lr: 5e-5}}
runtime:
  data_path: builtin:reviews_train
  eval_data_path: builtin:reviews_eval
  num_episode: 16
  sample_per_episode: 32
  train_global_batch_size: 16
  train_micro_batch_size: 16
  eval_episode_interval: 8
  keep_best: false
sampling:
  max_new_tokens: 24
algorithm:
  kl_coef: 0.2
