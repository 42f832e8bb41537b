# @package _global_
# The PPO workload of `make bench`: distilgpt2, 32 samples of exactly 24 tokens, two optimizer steps.
models:
  policy: {path: distilbert/distilgpt2, dtype: fp32}
  reference: {dtype: fp32}
  reward: {path: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, dtype: fp32}
  ppo_policy: {dtype: fp32, optimizer: {lr: 1e-5}}
  ppo_value: {dtype: fp32, optimizer: {lr: 1e-5}}
runtime:
  data_path: builtin:bench_reviews
  num_episode: 6
  sample_per_episode: 32
  train_global_batch_size: 16
  train_micro_batch_size: 16
sampling:
  max_new_tokens: 24
  ignore_eos: true
data:
  max_prompt_tokens: 16
