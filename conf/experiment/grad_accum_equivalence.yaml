# @package _global_
description: Four accumulated micro-batches against one whole batch
candidate:
  train:
    grad_accum: 4
