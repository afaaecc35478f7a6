# @package _global_
description: Tensor parallelism over two ranks against one process
candidate:
  parallelism:
    tp: 2
