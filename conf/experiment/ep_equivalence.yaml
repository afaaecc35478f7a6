# @package _global_
defaults:
  - override /model: tiny_moe

description: Expert parallelism over two ranks against one process
candidate:
  parallelism:
    ep: 2
