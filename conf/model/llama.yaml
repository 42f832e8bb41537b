# The dimensions of large models, so that they can be planned with no download and no token.
- paths: [meta-llama/Meta-Llama-3-70B-Instruct, meta-llama/Meta-Llama-3-70B]
  config: &llama70b
    model_type: llama
    vocab_size: 128256
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    max_position_embeddings: 8192
    tie_word_embeddings: false
- paths: [meta-llama/Llama-3.1-70B-Instruct, meta-llama/Llama-3.3-70B-Instruct, allenai/Llama-3.1-70B-Instruct-RM-RB2]
  config: {<<: *llama70b, max_position_embeddings: 131072}
- paths: [meta-llama/Meta-Llama-3-8B-Instruct, meta-llama/Meta-Llama-3-8B]
  config: &llama8b
    {<<: *llama70b, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32}
- paths: [meta-llama/Llama-3.1-8B-Instruct, Skywork/Skywork-Reward-V2-Llama-3.1-8B]
  config: {<<: *llama8b, max_position_embeddings: 131072}
