"""Takes two steps, and leaves processes behind that have no environment, no parent and a session of their own.

Its arguments are a folder for notes, and what to do. Each stray holds a lock on the file `stray-NAME` while it lives.
"""

import fcntl
import subprocess
import sys
import time
from pathlib import Path

import torch

NOTES, HOW = Path(sys.argv[1]), sys.argv[2]


def leave_stray():
    with (NOTES / f"stray-{HOW}").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        subprocess.run(
            ["/bin/sh", "-c", "trap '' TERM; /bin/sleep 300 &"],
            env={},
            start_new_session=True,
            pass_fds=[held.fileno()],
        )


def stray_lives(name):
    with (NOTES / f"stray-{name}").open() as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
leave_stray()
for _ in range(2):
    model(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if HOW == "outlasts":  # the other run's stray has to go, and its own has to stay
    while not (NOTES / "stray-ends").exists() or stray_lives("ends"):
        time.sleep(0.05)
    time.sleep(0.3)
    assert stray_lives("outlasts")
    (NOTES / "outlasted").touch()
    time.sleep(300)
