# @package _global_
# Small random models and made-up data: offline, and over in seconds. It suits every shipped workflow.
models:
  policy: {path: "random:llama", optimizer: {lr: 1e-3}}
  reward: {path: "random:reward", optimizer: {lr: 1e-3}}
  ppo_policy: {optimizer: {lr: 1e-3}}
  ppo_value: {optimizer: {lr: 1e-3}}
  teacher: {path: "random:gpt2"}
runtime:
  data_path: builtin:tiny_train
  eval_data_path: builtin:tiny_eval
  num_episode: 3
  sample_per_episode: 16
  train_global_batch_size: 8
  train_micro_batch_size: 4
  save_episode_interval: 2
  eval_episode_interval: 2
  offload: always
sampling:
  max_new_tokens: 12
