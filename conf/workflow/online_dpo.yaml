# @package _global_
# Online DPO: the reward ranks the policy's own responses, and DPO learns from the best and the worst.
workflow:
  samples_per_prompt: 2
  stages:
    generation: {op: generate, model: policy}
    reference: {op: logprobs, model: reference, rename: {logprobs: ref_logprobs}}
    reward: {op: score, model: reward, sum_of: "${algorithm.rewards}"}
    pairs: {op: pick_pairs}
    policy_update: {op: dpo_update, model: ppo_policy}
  sync: {policy: ppo_policy}
