# @package _global_
# GRPO on three tasks, each with its own reward. Set models.policy.path to the export of `calculator_sft`.
defaults:
  - override /workflow: grpo

workflow: {samples_per_prompt: 4}
models:
  answer: {function: math, num_cpu: 1}
  sentence: {function: format, num_cpu: 1, call: {args: {pattern: '\A\w+ (now )?has \d+ [a-z]+'}}}
  kindness: {path: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
  ppo_policy: {optimizer: {lr: 1e-5}}
tasks:
  products:  # several turns with a tool
    data_path: builtin:products_train
    eval_data_path: builtin:products_eval
    share: 1
    rewards: {answer: 1}
    rollout: {tools: ["stages.rollout.calculator:calculator"], max_turns: 3}
    sampling: {max_new_tokens: 80}
  sums:  # one turn of a chat, with two rewards
    data_path: builtin:sums_train
    eval_data_path: builtin:sums_eval
    share: 1
    rewards: {sentence: 1, answer: 1}
  reviews:  # plain text, and a classifier's log-odds as the reward
    data_path: builtin:reviews_train
    eval_data_path: builtin:reviews_eval
    share: 1
    rewards: {kindness: 1}
runtime:
  num_episode: 12
  sample_per_episode: 48
  train_micro_batch_size: 16
  generation_batch_size: 64
  eval_episode_interval: 12
  keep_best: false
  colocation: ["policy,ppo_policy,kindness"]
data: {eval_limit: 24}
sampling: {max_new_tokens: 24}
algorithm: {kl_coef: 0}
