includes: [policy_shared.yaml]
parallel_output: True
