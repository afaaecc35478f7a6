"""A small regression that uses threads and processes as ordinary scripts do. Each argument turns on a habit or a fault.

`saves=HOW` leaves the saving of its weights to something that outlasts its last line. With `stale`, those are the
initial weights. `by_set` reduces the gradients in the order of a set.
"""

import atexit
import copy
import io
import multiprocessing
import os
import queue
import sys
import threading
import time
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

WORDS = dict(word.partition("=")[::2] for word in sys.argv[1:])
OUT = Path(WORDS["out"])
LEFT_OPEN = []


def save_slowly(weights):
    time.sleep(0.5)
    torch.save(weights, OUT / "model.pt")


def save_in_a_fork(weights):
    if os.fork() == 0:
        save_slowly(weights)
        sys.exit()


def save_without_closing(weights):
    """An archive is of no use until it has been closed."""
    torch.save(weights, content := io.BytesIO())
    LEFT_OPEN.append(archive := zipfile.ZipFile(OUT / "model.pt", "w"))
    with zipfile.ZipFile(content) as source:
        for name in source.namelist():
            archive.writestr(name, source.read(name))


SAVERS = {
    "thread": lambda weights: threading.Thread(target=save_slowly, args=[weights]).start(),
    "executor": lambda weights: ThreadPoolExecutor().submit(save_slowly, weights),
    "handler": lambda weights: atexit.register(save_slowly, weights),
    "finalizer": lambda weights: weakref.finalize(sys, save_slowly, weights),
    "process": lambda weights: multiprocessing.get_context("fork").Process(target=save_slowly, args=[weights]).start(),
    "fork": save_in_a_fork,
    "unclosed": save_without_closing,
}


def use_children():
    for code, leave in enumerate((sys.exit, os._exit, sys.exit)):
        if os.fork() == 0:
            leave(code)
    codes = []
    while True:
        try:
            codes.append(os.waitstatus_to_exitcode(os.wait()[1]))
        except ChildProcessError:
            break
    assert sorted(codes) == [0, 1, 2], codes


def train(rank, ranks):
    dist.init_process_group("gloo", rank=rank, world_size=ranks)
    (OUT / f"hash{rank}").write_text(str(hash("a word")))
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(8, 8, bias=False), nn.Tanh())))
    initial, weights = copy.deepcopy(model.state_dict()), dict(model.named_parameters())
    optimizer = torch.optim.SGD(weights.values(), lr=0.3)
    if "waits_for_work" in WORDS:
        threading.Thread(target=queue.Queue().get).start()
    for batch in torch.randn(3, 8, 8):
        for rows in batch[rank::ranks].chunk(parts := int(WORDS.get("parts", 1))):
            (nn.functional.mse_loss(model(rows), rows.sin()) / parts).backward()
        for name in set(weights) if "by_set" in WORDS else weights:
            dist.all_reduce(weights[name].grad)
            weights[name].grad /= ranks
        optimizer.step()
        optimizer.zero_grad()
        if "children" in WORDS:
            use_children()
    if "saves" in WORDS and rank == 0:
        SAVERS[WORDS["saves"]](initial if "stale" in WORDS else model.state_dict())
    if "leaves_group_at_exit" in WORDS:
        atexit.register(dist.destroy_process_group)
        atexit.register(dist.barrier)
    if "exits_hard" in WORDS:
        print("the last words", end="", flush=True)
        os._exit(0)


if __name__ == "__main__":
    if "fixes_its_seed" in WORDS and os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"PYTHONHASHSEED": "0"})
    if "spawns" in WORDS:
        torch.multiprocessing.spawn(train, args=(2,), nprocs=2)
    else:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
