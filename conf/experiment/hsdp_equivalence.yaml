# @package _global_
description: Two replicas of two FSDP2 shards against one process
candidate:
  parallelism:
    dp_replicate: 2
    dp_shard: 2
