# @package _global_
# DPO, or IPO with algorithm.dpo_loss=ipo, on given pairs.
workflow:
  data: pairs
  stages:
    reference: {op: logprobs, model: reference, rename: {logprobs: ref_logprobs}}
    policy_update: {op: dpo_update, model: policy}
  eval:
    reference: {op: logprobs, model: reference, rename: {logprobs: ref_logprobs}}
    policy: {op: logprobs, model: policy}
    reward: {op: implicit_reward}
    accuracy: {op: pair_accuracy}
  best: eval_accuracy
