runtime_env:
  platform: DLC
  excludes: ["*pt", "logs"]

runtime:
  colocation:
    - policy,reference,reward,value,ppo_policy,ppo_value
