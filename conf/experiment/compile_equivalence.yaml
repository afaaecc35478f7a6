# @package _global_
description: torch.compile against eager execution
candidate:
  train:
    compile: true
