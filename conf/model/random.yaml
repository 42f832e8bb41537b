# Small models with seeded random weights and a byte tokenizer, built on first use. `config` is transformers'.
- paths: ["random:gpt2"]
  config: &gpt2
    {model_type: gpt2, vocab_size: 260, n_embd: 32, n_layer: 2, n_head: 4, n_positions: 1536, tie_word_embeddings: true}
- paths: ["random:llama"]
  config: &llama
    model_type: llama
    vocab_size: 260
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    max_position_embeddings: 2048
    tie_word_embeddings: false
- paths: ["random:qwen2"]
  config: {<<: *llama, model_type: qwen2, tie_word_embeddings: true}
- paths: ["random:reward"]
  config: {<<: *gpt2, num_labels: 1, architectures: [GPT2ForSequenceClassification], initializer_range: 0.2}
- paths: ["random:llama-reward"]
  config: {<<: *llama, num_labels: 1, architectures: [LlamaForSequenceClassification], initializer_range: 0.2}
