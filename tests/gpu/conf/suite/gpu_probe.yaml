description: The same two runs with and without the probe
overrides:
  model: gpu_llama
  train: {steps: 8, seq_len: 512, precision: bf16}
  checks: {level: exact, require: [loss]}
experiments:
  - {name: with_probe, experiment: activation_checkpointing}
  - {name: without_probe, experiment: activation_checkpointing, overrides: {checks.probe: false}}
