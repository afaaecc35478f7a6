# @package _global_
description: A tiny model of every causal architecture of transformers, or your own, under each feature
train:
  steps: 3
  global_batch: 4
grid:
  model.type: ["*"]
cases:
  dp:
    candidate: {parallelism: {dp_replicate: 2}}
  fsdp2:
    candidate: {parallelism: {dp_shard: 2}}
  tp:
    candidate: {parallelism: {tp: 2}}
  cp:
    candidate: {parallelism: {cp: 2}}
  accumulation:
    candidate: {train: {grad_accum: 2}}
  checkpointing:
    candidate: {train: {activation_checkpointing: true}}
  resuming:
    candidate: {checkpoint: {at: [2]}}
