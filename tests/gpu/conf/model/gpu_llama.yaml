# 70 million parameters: enough that cuBLAS's workspace is a small part of the peak.
path: null
config:
  model_type: llama
  vocab_size: 16384
  hidden_size: 768
  intermediate_size: 2048
  num_hidden_layers: 6
  num_attention_heads: 12
  num_key_value_heads: 4
  tie_word_embeddings: false
