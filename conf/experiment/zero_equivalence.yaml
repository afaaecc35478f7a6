# @package _global_
description: DeepSpeed's ZeRO stages 1 to 3 over two ranks against one process
candidate:
  parallelism:
    dp_shard: 2
grid:
  candidate.parallelism.zero: [1, 2, 3]
