# @package _global_
# PPO with Llama-3-8B in every role, on one node of 8 GPUs. The policy is gated: set HF_TOKEN.
defaults:
  - override /cluster: 1x8
  - _self_

models:
  policy: {path: meta-llama/Meta-Llama-3-8B-Instruct, num_gpu: 8, engine: sglang, dtype: bf16}
  reward:
    path: Skywork/Skywork-Reward-V2-Llama-3.1-8B
    num_gpu: ${models.policy.num_gpu}
    dtype: ${models.policy.dtype}
  reference: {num_gpu: "${models.policy.num_gpu}", dtype: "${models.policy.dtype}"}
  value: {num_gpu: "${models.policy.num_gpu}"}
  ppo_policy: &trainer
    num_gpu: ${models.policy.num_gpu}
    dtype: ${models.policy.dtype}
    zero_stage: 3
    gradient_checkpointing: true
    optimizer: {lr: 5e-7, warmup_steps: 10}
  ppo_value:
    <<: *trainer
    optimizer: {lr: 5e-6}
runtime:
  data_path: trl-lib/ultrafeedback-prompt
  num_episode: 200
  sample_per_episode: 512
  train_global_batch_size: 128
  train_micro_batch_size: 4
  save_episode_interval: 20
data:
  max_prompt_tokens: 1024
sampling:
  max_new_tokens: 1024
