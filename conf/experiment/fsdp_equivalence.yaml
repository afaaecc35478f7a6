# @package _global_
description: FSDP2 over two ranks against one process
candidate:
  parallelism:
    dp_shard: 2
