# @package _global_
# RLOO: a whole response is one action, and its baseline is the mean of the others in its group.
workflow:
  samples_per_prompt: 4
  stages:
    generation: {op: generate, model: policy}
    old_logprobs: {op: logprobs, model: ppo_policy, rename: {logprobs: old_logprobs}, when: sampler_differs}
    reference: {op: logprobs, model: reference, rename: {logprobs: ref_logprobs}, when: "${algorithm.kl_coef}"}
    reward: {op: score, model: reward, sum_of: "${algorithm.rewards}"}
    advantage: {op: leave_one_out}
    policy_update: {op: ppo_policy_update, model: ppo_policy}
  sync: {policy: ppo_policy}

algorithm:
  ratio: product
  loss_normalization: sequence
