includes:
  - policy_shared.yaml
  - base_train.yaml
lr: ${policy_lr:5e-5}
