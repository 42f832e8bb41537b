# @package _global_
# On-policy distillation: the student samples, and each token's advantage is how much likelier the teacher finds it.
workflow:
  stages:
    generation: {op: generate, model: policy}
    old_logprobs: {op: logprobs, model: ppo_policy, rename: {logprobs: old_logprobs}, when: sampler_differs}
    teacher: {op: teacher_logprobs, model: teacher}
    advantage: {op: teacher_advantage}
    policy_update: {op: ppo_policy_update, model: ppo_policy}
  eval:
    generation: {op: generate, model: policy}
    teacher: {op: teacher_logprobs, model: teacher}
    reverse_kl: {op: reverse_kl}
    reward: {op: score, model: reward, sum_of: "${algorithm.rewards}", when: "${algorithm.rewards}"}
  sync: {policy: ppo_policy}
  best: -eval_reverse_kl

models:
  teacher: {}

runtime:
  colocation: ["policy,teacher,reward,ppo_policy"]

algorithm:
  gamma: 0.0
