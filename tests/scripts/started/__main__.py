"""Trains as the rank that its environment names."""

import sys

import torch.distributed as dist

from .loop import train

dist.init_process_group("gloo")
train(sys.argv[1:])
