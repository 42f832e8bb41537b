# @package _global_
# `gsm8k` with a calculator that the model may call, for one GPU of 48 GB or more.
defaults:
  - gsm8k
  - _self_

rollout:
  tools: ["stages.rollout.calculator:calculator"]
  max_turns: 8
  concurrency: 512
sampling:
  max_new_tokens: 1024
