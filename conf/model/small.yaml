# The dimensions of the models in the small experiments.
- paths: [distilbert/distilgpt2]
  config: {model_type: gpt2, vocab_size: 50257, n_embd: 768, n_layer: 6, n_head: 12, n_positions: 1024}
- paths: [openai-community/gpt2]
  config: {model_type: gpt2, vocab_size: 50257, n_embd: 768, n_layer: 12, n_head: 12, n_positions: 1024}
- paths: [distilbert/distilbert-base-uncased-finetuned-sst-2-english]
  config:
    model_type: distilbert
    vocab_size: 30522
    dim: 768
    hidden_dim: 3072
    n_layers: 6
    n_heads: 12
    max_position_embeddings: 512
    id2label: {0: NEGATIVE, 1: POSITIVE}
- paths: [HuggingFaceTB/SmolLM2-135M-Instruct]
  config:
    model_type: llama
    vocab_size: 49152
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    max_position_embeddings: 8192
    tie_word_embeddings: true
- paths: [Qwen/Qwen2.5-1.5B-Instruct]
  config:
    model_type: qwen2
    vocab_size: 151936
    hidden_size: 1536
    intermediate_size: 8960
    num_hidden_layers: 28
    num_attention_heads: 12
    num_key_value_heads: 2
    max_position_embeddings: 32768
    tie_word_embeddings: true
- paths: [HuggingFaceTB/SmolVLM-256M-Instruct]
  config:
    model_type: idefics3
    scale_factor: 4
    tie_word_embeddings: false
    text_config:
      model_type: llama
      vocab_size: 49280
      hidden_size: 576
      intermediate_size: 1536
      num_hidden_layers: 30
      num_attention_heads: 9
      num_key_value_heads: 3
      max_position_embeddings: 8192
    vision_config:
      {hidden_size: 768, intermediate_size: 3072, num_hidden_layers: 12, num_attention_heads: 12, image_size: 512, patch_size: 16}
