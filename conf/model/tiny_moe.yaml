path: null
config:
  model_type: qwen3_moe
  vocab_size: 288
  hidden_size: 64
  intermediate_size: 128
  moe_intermediate_size: 32
  num_hidden_layers: 2
  num_attention_heads: 8
  num_key_value_heads: 4
  num_experts: 4
  num_experts_per_tok: 2
  norm_topk_prob: true
  tie_word_embeddings: false
  attention_dropout: 0.0
