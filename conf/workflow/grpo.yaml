# @package _global_
# GRPO: a response's baseline is its group, and the KL is a term of the loss.
workflow:
  samples_per_prompt: 8
  stages:
    generation: {op: generate, model: policy}
    old_logprobs: {op: logprobs, model: ppo_policy, rename: {logprobs: old_logprobs}, when: sampler_differs}
    reference: {op: logprobs, model: reference, rename: {logprobs: ref_logprobs}, when: "${algorithm.kl_coef}"}
    reward: {op: score, model: reward, sum_of: "${algorithm.rewards}"}
    advantage: {op: group_advantage}
    policy_update: {op: ppo_policy_update, model: ppo_policy}
  sync: {policy: ppo_policy}

algorithm:
  kl_coef: 0.04
  kl_in: loss
  loss_normalization: sequence
