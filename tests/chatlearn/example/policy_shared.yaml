include: base.yaml
pretrain_or_model: ${policy_model_path:distilbert/distilgpt2}
tensor_model_parallel_size: 1
