path: null
config:
  model_type: mlp
  vocab_size: 288
  width: 64
  num_hidden_layers: 2
