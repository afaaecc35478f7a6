# @package _global_
defaults:
  - override /recipe: loop

description: Every layout of dp_replicate, dp_shard, tp and cp up to 2, against one process
grid:
  candidate.parallelism.dp_replicate: [1, 2]
  candidate.parallelism.dp_shard: [1, 2]
  candidate.parallelism.tp: [1, 2]
  candidate.parallelism.cp: [1, 2]
