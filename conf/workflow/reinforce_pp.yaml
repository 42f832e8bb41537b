# @package _global_
# REINFORCE++: PPO with no critic. Returns, whitened over the episode, are the advantages.
workflow:
  stages:
    generation: {op: generate, model: policy}
    old_logprobs: {op: logprobs, model: ppo_policy, rename: {logprobs: old_logprobs}, when: sampler_differs}
    reference: {op: logprobs, model: reference, rename: {logprobs: ref_logprobs}, when: "${algorithm.kl_coef}"}
    reward: {op: score, model: reward, sum_of: "${algorithm.rewards}"}
    advantage: {op: discounted_returns}
    policy_update: {op: ppo_policy_update, model: ppo_policy}
  sync: {policy: ppo_policy}
