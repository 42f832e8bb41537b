# @package _global_
# The demo's task by REINFORCE++, with no critic.
defaults:
  - sentiment
  - _self_
  - override /workflow: reinforce_pp

runtime: {num_episode: 12}
