# @package _global_
description: FSDP2's activation checkpointing with dropout on (fails, from a bug in accelerate)
parallelism:
  dp_shard: 2
model:
  overrides:
    attention_dropout: 0.1
candidate:
  train:
    activation_checkpointing: true
