# @package _global_
# GRPO on school maths problems with Qwen3-30B-A3B, a mixture of 128 experts, on two nodes of 8 GPUs.
defaults:
  - override /workflow: grpo
  - override /cluster: 2x8
  - _self_

models:
  policy:
    path: Qwen/Qwen3-30B-A3B
    num_gpu: 16
    engine: sglang
    dtype: bf16
    tensor_model_parallel_size: 4  # one key-value head a GPU
    sglang: {memory_fraction: 0.5}
  reference: &split
    num_gpu: ${models.policy.num_gpu}
    dtype: ${models.policy.dtype}
    zero_stage: 3
    expert_model_parallel_size: 8  # tokens go to their experts within a node
  reward: {function: math, num_cpu: 4}
  ppo_policy:
    <<: *split
    optimizer: {lr: 1e-6, warmup_steps: 10}
runtime:
  data_path: openai/gsm8k:main
  eval_data_path: ${runtime.data_path}  # its `test` split
  num_episode: 200
  sample_per_episode: 512
  train_global_batch_size: 256
  max_tokens_per_pass: 16384
  save_episode_interval: 20
  eval_episode_interval: 20
data:
  prompt_template: "{prompt}\nReason step by step, and put the final number in \\boxed{}."
  as_chat: true
  max_prompt_tokens: 512
  eval_limit: 512
sampling:
  max_new_tokens: 4096
algorithm:
  kl_coef: 0.001
  loss_normalization: token
