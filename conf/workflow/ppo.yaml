# @package _global_
# PPO: a critic gives each token a baseline, and the KL to the reference lowers each token's reward.
workflow:
  stages:
    generation: {op: generate, model: policy}
    old_logprobs: {op: logprobs, model: ppo_policy, rename: {logprobs: old_logprobs}, when: sampler_differs}
    reference: {op: logprobs, model: reference, rename: {logprobs: ref_logprobs}, when: "${algorithm.kl_coef}"}
    reward: {op: score, model: reward, sum_of: "${algorithm.rewards}"}
    value: {op: values, model: value}
    advantage: {op: gae}
    policy_update: {op: ppo_policy_update, model: ppo_policy}
    value_update: {op: ppo_value_update, model: ppo_value}
  sync: {policy: ppo_policy, value: ppo_value}
  export: ppo_policy
