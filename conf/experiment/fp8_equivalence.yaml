# @package _global_
description: torchao float8 against bf16, with FSDP on both sides
parallelism:
  dp_shard: 2
train:
  precision: bf16
candidate:
  parallelism:
    fp8: true
