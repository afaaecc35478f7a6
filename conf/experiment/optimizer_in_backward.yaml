# @package _global_
defaults:
  - override /recipe: loop
  - override /model: mlp

description: Stepping the optimizer inside backward under FSDP2, for equal bits and less memory
parallelism:
  dp_shard: 2
model:
  overrides: {width: 768, num_hidden_layers: 24}
train:
  steps: 3
  seq_len: 8
  clip_norm: 0
env:
  # On a CPU the peak is the whole process's. This makes glibc give freed tensors back at once.
  MALLOC_MMAP_THRESHOLD_: 65536
candidate:
  train:
    optimizer_in_backward: true
grid:
  train.activation_checkpointing: [false, true]
checks:
  level: exact
  memory_saving: {min: 0.5, max: 1.2}
