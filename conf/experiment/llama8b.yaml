# @package _global_
# PPO with Llama-3-8B in every role, on one node of 8 GPUs. The policy is gated: set HF_TOKEN.
defaults:
  - override /cluster: 1x8
  - _self_

models:
  policy:
    path: meta-llama/Meta-Llama-3-8B-Instruct
    num_gpu: 8
    engine: sglang
    dtype: bf16
    sglang: {memory_fraction: 0.4}  # the weights, and 15 GiB of cache for a replica's 64 samples
  reference: &sharded
    num_gpu: ${models.policy.num_gpu}
    dtype: ${models.policy.dtype}
    zero_stage: 3
  reward:
    <<: *sharded
    path: Skywork/Skywork-Reward-V2-Llama-3.1-8B
  value: {num_gpu: "${models.policy.num_gpu}", zero_stage: 3}
  ppo_policy:
    <<: *sharded
    optimizer: {lr: 5e-7, warmup_steps: 10}
  ppo_value:
    <<: *sharded
    path: ${models.reward.path}  # it must have the policy's vocabulary
    optimizer: {lr: 5e-6, warmup_steps: 10}
runtime:
  data_path: trl-lib/ultrafeedback-prompt
  eval_data_path: ${runtime.data_path}  # its `test` split
  num_episode: 200
  sample_per_episode: 512
  train_global_batch_size: 128
  train_micro_batch_size: 16
  save_episode_interval: 20
  eval_episode_interval: 20
data:
  max_prompt_tokens: 1024
  eval_limit: 512
sampling:
  max_new_tokens: 1024
algorithm:
  truncation_penalty: 10
