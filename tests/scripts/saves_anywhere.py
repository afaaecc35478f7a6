"""Trains a small model, and saves it in its working folder in each of the ways that its arguments name."""

import datetime
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

HAS = set(sys.argv[1:])
if "file_store" in HAS:
    os.makedirs("meeting", exist_ok=True)
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("gloo", init_method=f"file://{Path.cwd()}/meeting/store", **place)
else:
    dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
initial = {name: tensor.clone() for name, tensor in net.state_dict().items()}
model, optimizer = nn.parallel.DistributedDataParallel(net), torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
batches, first = torch.randn(4, 8, 8), 0
if "--resume" in HAS:
    saved = torch.load("checkpoints/model.pt")
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]
    assert Path("train.log").read_text() == "earlier\n" + "step\n" * first and not Path("checkpoints/old.pt").exists()

for step, batch in enumerate(batches[first:], first + 1):
    rows = batch[rank::ranks]
    nn.functional.mse_loss(model(rows), rows.sum(1, keepdim=True).sin()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        with open("train.log", "a") as log:
            print("step", file=log)
        if "every_step" in HAS:
            Path("checkpoints/old.pt").unlink(missing_ok=True)
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, "checkpoints/model.pt")
    dist.barrier()

weights = initial if "stale" in HAS and ranks > 1 else net.state_dict()
last = weights["2.weight"]
if rank == 0:
    stamped = Path("logs", datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f"))
    stamped.mkdir(parents=True)
    (stamped / "run.json").write_text(json.dumps({"steps": 4, "elapsed": os.times().elapsed}))
    if "torch" in HAS:
        shutil.move("checkpoints", "checkpoints.old")
        os.mkdir("checkpoints")
        with tempfile.NamedTemporaryFile(dir="checkpoints", delete=False) as file:
            torch.save(weights, file.name)
        os.replace(file.name, "checkpoints/model.pt")
        torch.jit.trace(net, batches[0]).save("checkpoints/traced")
    if "safetensors" in HAS:
        save_file(weights, "checkpoints/model.safetensors")
    if "numpy" in HAS:
        np.save("checkpoints/last.npy", last.numpy())
        last.numpy().tofile("checkpoints/raw")
    if "in_place" in HAS:
        table = np.load("table.npy", mmap_mode="r+")
        table[:] = last.numpy()
        table.flush()
    if "stamped" in HAS:
        torch.save(weights, stamped / "model.pt")
    if "database" in HAS:
        with sqlite3.connect("results.db") as database:
            database.execute("create table runs (loss)")
dist.barrier()

if "torch" in HAS:
    assert torch.load("checkpoints/model.pt", mmap=True)["2.weight"].equal(last)
    assert torch.jit.load("checkpoints/traced").state_dict()["2.weight"].equal(net[2].weight)
    assert Path("checkpoints.old/model.pt").read_text() == "weeks of training"
if "safetensors" in HAS:
    assert load_file("checkpoints/model.safetensors")["2.weight"].equal(last)
if "numpy" in HAS:
    assert (np.load("checkpoints/last.npy") == np.fromfile("checkpoints/raw", np.float32)).all()
if "distributed" in HAS:
    mesh = init_device_mesh("cpu", (ranks,))
    dcp.save({name: distribute_tensor(one, mesh, [Shard(0)]) for name, one in weights.items()}, checkpoint_id="sharded")
    dcp.load(initial, checkpoint_id="sharded")
    assert initial["2.weight"].equal(last)
dist.destroy_process_group()
