path: null
config:
  model_type: gpt2
  vocab_size: 288
  n_embd: 64
  n_layer: 2
  n_head: 4
  n_positions: 256
  bos_token_id: 257
  eos_token_id: 257
  attn_pdrop: 0.0
  embd_pdrop: 0.0
  resid_pdrop: 0.0
