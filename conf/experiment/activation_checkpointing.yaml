# @package _global_
description: Recomputed activations against stored ones
candidate:
  train:
    activation_checkpointing: true
