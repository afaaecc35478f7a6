# @package _global_
defaults:
  - override /recipe: loop
  - override /model: mlp

description: A checkpoint saved under one layout and loaded under another, bit for bit
train:
  steps: 4
candidate:
  checkpoint:
    at: [2]
    audit: true
cases:
  fsdp1_to_fsdp2:
    candidate:
      checkpoint: {saved_by: {parallelism: {dp_shard: 2}, fsdp: {version: 1}}}
      parallelism: {dp_shard: 2}
      fsdp: {reshard_after_forward: false}
  fsdp1_to_fsdp2_tp:
    candidate:
      checkpoint: {saved_by: {parallelism: {dp_shard: 2}, fsdp: {version: 1}}}
      parallelism: {dp_shard: 2, tp: 2}
  full_fsdp1_to_fsdp2_tp:
    candidate:
      checkpoint: {saved_by: {parallelism: {dp_shard: 2}, fsdp: {version: 1, state_dict_type: full}}}
      parallelism: {dp_shard: 2, tp: 2}
      fsdp: {state_dict_type: full}
  tp_to_fsdp2_tp:
    candidate:
      checkpoint: {saved_by: {parallelism: {tp: 2}}}
      parallelism: {dp_shard: 2, tp: 2}
  fsdp2_tp_to_tp: &fsdp2_tp_to_tp
    candidate:
      checkpoint: {saved_by: {parallelism: {dp_shard: 2, tp: 2}}}
      parallelism: {tp: 2}
  two_ranks_to_four:
    candidate:
      checkpoint: {saved_by: {parallelism: {dp_shard: 2}}}
      parallelism: {dp_shard: 4}
  partial_tp_plan:
    candidate:
      checkpoint: {saved_by: {parallelism: {tp: 2, tp_layers: [layers.0]}}}
      parallelism: {dp_shard: 2, tp: 2, tp_layers: [layers.1]}
  width_2: {<<: *fsdp2_tp_to_tp, model: {overrides: {width: 2}}}
  width_3: {<<: *fsdp2_tp_to_tp, model: {overrides: {width: 3}}}
  width_5: {<<: *fsdp2_tp_to_tp, model: {overrides: {width: 5}}}
