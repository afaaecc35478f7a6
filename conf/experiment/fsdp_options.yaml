# @package _global_
defaults:
  - override /recipe: loop

description: Each option of FSDP1 and FSDP2, against one process
train:
  steps: 4
candidate:
  parallelism:
    dp_shard: 2
grid:
  candidate.fsdp.version: [1, 2]
cases:
  full:
    candidate: {fsdp: {sharding: full}, train: {process_group_timeout: 300}}
  gradient_only:
    candidate: {fsdp: {sharding: gradient_only}}
  no_sharding:
    candidate: {fsdp: {sharding: none}}
  hybrid:
    candidate: {fsdp: {sharding: hybrid}, parallelism: {dp_replicate: 2}}
  hybrid_no_reshard:
    candidate: {fsdp: {sharding: hybrid, reshard_after_forward: false}, parallelism: {dp_replicate: 2}}
  wrap_by_class:
    candidate: {fsdp: {wrap_classes: [LlamaAttention, LlamaMLP]}}
  wrap_by_size:
    candidate: {fsdp: {wrap: size, wrap_min_params: 8000}}
  no_wrapping:
    candidate: {fsdp: {wrap: none}}
  flat_parameters:
    candidate: {fsdp: {use_orig_params: false}}
  offload:
    candidate: {fsdp: {offload: true}}
  bf16_reduced_in_fp32:
    train: {precision: bf16}
    candidate: {fsdp: {mixed_precision: {param: bf16, reduce: fp32}}}
  bf16_buffers:
    train: {precision: bf16}
    candidate: {fsdp: {mixed_precision: {param: bf16, reduce: bf16, buffer: bf16}}}
  checkpoint_mlp:
    candidate: {train: {activation_checkpointing: true, checkpoint_classes: [LlamaMLP]}}
  accumulate:
    candidate: {train: {grad_accum: 2}}
  accumulate_synced:
    candidate: {train: {grad_accum: 2, sync_each_micro_batch: true}}
  clip_by_norm:
    train: {clip_norm: 0.1}
  clip_by_value:
    train: {clip_norm: 0, clip_value: 0.01}
