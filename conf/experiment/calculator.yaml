# @package _global_
# GRPO teaches the export of `calculator_sft` to use its tool for three-digit products. Set models.policy.path to it.
defaults:
  - override /workflow: grpo

workflow: {samples_per_prompt: 4}
models:
  reward: {function: math, num_cpu: 1}
  ppo_policy: {optimizer: {lr: 1e-5}}
rollout:
  tools: ["stages.rollout.calculator:calculator"]
  max_turns: 3
runtime:
  data_path: builtin:products_train
  eval_data_path: builtin:products_eval
  num_episode: 8
  sample_per_episode: 32
  train_micro_batch_size: 16
  generation_batch_size: 64
  eval_episode_interval: 8
  keep_best: false
data: {max_prompt_tokens: 48}
sampling: {max_new_tokens: 80}
algorithm: {kl_coef: 0}
