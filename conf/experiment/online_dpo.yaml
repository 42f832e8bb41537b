# @package _global_
# The demo's task by online DPO: the reward model ranks two responses to each prompt.
defaults:
  - sentiment
  - _self_
  - override /workflow: online_dpo

runtime: {num_episode: 12}
