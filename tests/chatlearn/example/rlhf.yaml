# PPO in ChatLearn's dialect, small enough for a laptop.
includes:
  - cluster.yaml

models:
  policy:
    model_config_file: policy_inference.yaml
    num_gpu: ${num_gpu:1}
    trainable: False
    sync_frequency: 1
  reference:
    model_config_file: reference.yaml
    num_device: ${num_gpu:1}
    generation_batch_size: ${ref_generation_batch_size:16}
    trainable: False
  reward:
    model_config_file: reward.yaml
    num_gpu: ${num_gpu:1}
    trainable: False
  value:
    model_config_file: policy_shared.yaml
    num_gpu: ${num_gpu:1}
    trainable: False
  ppo_policy:
    model_config_file: policy_trainer.yaml
    num_gpu: ${num_gpu:1}
    trainable: True
    offload_optimizer_states: ${offload:False}
    lora:
      enable_lora: ${enable_lora_policy:False}
      lora_dim: 4
  ppo_value:
    model_config_file: value_trainer.yaml
    num_gpu: ${num_gpu:1}
    trainable: True

runtime:
  num_episode: ${num_episode:4}
  sample_per_episode: ${sample_per_episode:16}
  train_global_batch_size: ${train_global_batch_size:8}
  train_micro_batch_size: 8
  save_episode_interval: 2
  eval_episode_interval: 2
  data_path: ${data_path:builtin:reviews_train}
  eval_data_path: ${eval_data_path:builtin:reviews_eval}
  eval_data_num_limit: 8
  training_data_num_limit: -1
  output_dir: ${output_dir}
  exp_name: ${exp_name:chatlearn-example}
