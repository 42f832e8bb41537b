includes:
  - policy_shared.yaml
  - base_train.yaml
