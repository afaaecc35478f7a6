"""Starts its own ranks, on a port that is written into it. Its arguments are their number, and how to start them."""

import sys

import torch.distributed as dist
import torch.multiprocessing as mp
from loop import train


def worker(rank, ranks, words):
    dist.init_process_group("gloo", init_method="tcp://127.0.0.1:29611", rank=rank, world_size=ranks)
    train(words)


if __name__ == "__main__":
    ranks, method, *words = sys.argv[1:]
    mp.start_processes(worker, (int(ranks), words), nprocs=int(ranks), start_method=method)
