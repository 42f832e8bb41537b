# @package _global_
# Supervised fine-tuning on given completions.
workflow:
  data: completions
  stages:
    policy_update: {op: sft_update, model: policy}
  eval:
    policy: {op: logprobs, model: policy}
    loss: {op: token_loss}
  best: -eval_loss
