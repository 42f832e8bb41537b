# @package _global_
# GRPO with Qwen3-8B and responses of up to 32,768 tokens, on one node of 8 GPUs. Four ranks share each row.
# The school maths problems are a stand-in: give it problems that need so long an answer.
defaults:
  - override /workflow: grpo
  - override /cluster: 1x8
  - _self_

models:
  policy:
    path: Qwen/Qwen3-8B
    num_gpu: 8
    engine: sglang
    dtype: bf16
    tensor_model_parallel_size: 2
  reference: &long
    num_gpu: ${models.policy.num_gpu}
    dtype: ${models.policy.dtype}
    zero_stage: 3
    sequence_parallel_size: 4
    mlp_tile_tokens: 4096
  reward: {function: math, num_cpu: 4}
  ppo_policy:
    <<: *long
    optimizer: {lr: 1e-6, warmup_steps: 10}
runtime:
  data_path: openai/gsm8k:main
  eval_data_path: ${runtime.data_path}  # its `test` split
  num_episode: 200
  sample_per_episode: 128
  train_global_batch_size: 64
  max_tokens_per_pass: 16384
  save_episode_interval: 10
  eval_episode_interval: 20
data:
  prompt_template: "{prompt}\nReason step by step, and put the final number in \\boxed{}."
  as_chat: true
  max_prompt_tokens: 1024
  eval_limit: 128
sampling:
  max_new_tokens: 32768
algorithm:
  kl_coef: 0.001
  loss_normalization: token
