# @package _global_
description: An unbroken run against one stopped and resumed twice, from the middle of its second epoch
data:
  rows: 32  # four steps an epoch
parallelism:
  dp_shard: 2
candidate:
  checkpoint:
    at: [6, 9]
train:
  steps: 11
grid:
  recipe: [trainer, loop]
cases:
  same_layout: {}
  other_layout:
    candidate:
      checkpoint: {saved_by: {parallelism: {dp_shard: 4}}}
