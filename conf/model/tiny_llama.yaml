path: null
config:
  model_type: llama
  vocab_size: 288
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 8
  num_key_value_heads: 4
  tie_word_embeddings: false
  attention_dropout: 0.0
