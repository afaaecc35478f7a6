# @package _global_
description: Every layout of dp_shard, tp and cp up to 2 that the Trainer can do, against one process
grid:
  candidate.parallelism.dp_shard: [1, 2]
  candidate.parallelism.tp: [1, 2]
  candidate.parallelism.cp: [1, 2]
