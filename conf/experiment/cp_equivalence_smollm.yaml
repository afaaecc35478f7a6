# @package _global_
defaults:
  - override /model: smollm_135m

description: Context parallelism on SmolLM-135M in bf16, with FSDP2 on both sides
fsdp:
  version: 2
train:
  precision: bf16
  steps: 10
  global_batch: 1
  seq_len: 128
candidate:
  parallelism:
    cp: 2
    cp_comm: alltoall
checks:
  loss:
    rtol: 0.02
    atol: 0.02
