"""The least that counts as training: it needs no transformers, so that a cluster's tests are quick.

With GATE set to a folder, each rank notes its process id there, and waits after one step for a file named `open`.
With STRAYS set to a folder, it starts a process that has no environment or parent, and notes that one's id there.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

settings = json.loads(Path(sys.argv[sys.argv.index("--settings") + 1]).read_text())
gate = Path(os.environ["GATE"], "open") if "GATE" in os.environ else None
rank, world = int(os.environ.get("RANK", 0)), settings["world_size"]
train = settings["side"]["train"]

if "STRAYS" in os.environ:
    stray = "trap '' TERM; /bin/sleep 600 & : > $!"
    subprocess.run(["/bin/sh", "-c", stray], cwd=os.environ["STRAYS"], env={}, start_new_session=True)

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
model.config = SimpleNamespace(_attn_implementation="sdpa")
if world > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=train["lr"])
print(
    "arguments:",
    json.dumps(sys.argv[1:]),
    "variable:",
    json.dumps(os.environ.get("AS_TYPED")),
    os.environ.get("MY_TOKEN", "")[::-1],
)
for step in range(train["steps"]):
    model(torch.randn(train["global_batch"], 4)[rank::world]).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), train["clip_norm"])
    optimizer.step()
    optimizer.zero_grad()
    if gate and step == 0:
        gate.with_name(f"waiting-{rank}-{os.getpid()}").touch()
        while not gate.exists():
            time.sleep(0.2)
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
