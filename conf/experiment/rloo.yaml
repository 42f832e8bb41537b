# @package _global_
# The demo's task by RLOO, with no critic.
defaults:
  - sentiment
  - _self_
  - override /workflow: rloo

runtime: {num_episode: 12}
