# @package _global_
description: Context parallelism over two ranks against one process
candidate:
  parallelism:
    cp: 2
