"""A loop that imports only torch, which makes cold starts cheap. Its last rank goes wrong as its last argument says."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

HOW = sys.argv[-1]
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def go_wrong():
    if HOW == "raises":
        raise ValueError("[bold]planted[/bold] error")
    if HOW == "is_killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if HOW == "waits":
        notes = Path(os.environ["MISBEHAVE_NOTES"])
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        (notes / "waiting").touch()
        while not (notes / "released").exists():
            time.sleep(0.1)


torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
if WORLD > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    if step == 1 and RANK == WORLD - 1:
        go_wrong()
    model(torch.randn(8, 4)[RANK::WORLD]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
