# @package _global_
# No training: the mean reward, and pass@k for k up to samples_per_prompt.
workflow:
  eval:
    generation: {op: generate, model: policy}
    reward: {op: score, model: reward, sum_of: "${algorithm.rewards}"}
    pass_at_k: {op: pass_at_k}
