# The workflow's file is laid over this one, then the experiment's, then the command line.
defaults:
  - _self_
  - cluster: local
  - network: default

# The models of the shipped workflows. A workflow leaves out the models that it does not name.
models:
  policy: {}
  reference: {path: "${models.policy.path}"}
  reward: {}
  value: {path: "${models.ppo_value.path}", dtype: "${models.ppo_value.dtype}"}
  ppo_policy: {path: "${models.policy.path}"}
  ppo_value: {path: "${models.policy.path}"}

runtime:
  colocation: ["policy,reference,reward,value,ppo_policy,ppo_value"]

hydra:
  run: {dir: ""}  # if an experiment sets it, it stands for runtime.output_dir
  sweep: {dir: ""}  # the same, for --multirun
