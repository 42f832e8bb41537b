# @package _global_
# How kind distilgpt2's reviews are. Point models.policy.path at an export to judge a run.
defaults:
  - sentiment
  - _self_
  - override /workflow: evaluate

workflow: {samples_per_prompt: 4}
algorithm: {pass_score: 0}
