"""Under torchrun: fails unless the ranks can sum a tensor on the device that the argument names."""

import os
import sys

import torch
import torch.distributed as dist

if __name__ == "__main__":
    device = sys.argv[1]
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()
    dist.destroy_process_group()
