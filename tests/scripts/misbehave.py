"""The Trainer recipe, going wrong on its last rank in the way that its last argument names."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import TrainerCallback

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "recipes"))
import trainer as recipe

HOW = sys.argv.pop()
LAST_RANK = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
NOTES = Path(os.environ.get("MISBEHAVE_NOTES", "."))


def take_a_port_twice():
    with socket.create_server(("127.0.0.1", 0)) as first:
        socket.create_server(first.getsockname())


def take_a_port_twice_at_first():
    if not (NOTES / "tried").exists():
        (NOTES / "tried").touch()
        take_a_port_twice()


def wait_for_release():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    (NOTES / "waiting").touch()
    while not (NOTES / "released").exists():
        time.sleep(0.05)


def chatter():
    while True:
        print("still here", flush=True)
        time.sleep(0.2)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def raise_an_error():
    raise ValueError("[bold]planted[/bold] error")


def leave_state():
    assert not hasattr(torch, "left_by_another_run")
    torch.left_by_another_run = True


AT_STEP_2 = {
    "raises": raise_an_error,
    "allocates": lambda: torch.empty(2**50),
    "is_killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exits_quietly": lambda: os._exit(7),
    "hangs": lambda: time.sleep(600),
    "chatters": chatter,
    "fills_disk": fill_the_disk,
    "port_always": take_a_port_twice,
    "port_once": take_a_port_twice_at_first,
    "waits": wait_for_release,
    "leaves_state": leave_state,
}


class Misbehave(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == 1 and LAST_RANK and HOW in AT_STEP_2:
            AT_STEP_2[HOW]()
        if state.global_step == 1 and HOW == "diverges":
            model.lm_head.weight.data.fill_(torch.nan)

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= HOW == "stops_early"


def build_trainer(*args, build=recipe.build_trainer):
    trainer = build(*args)
    trainer.add_callback(Misbehave)
    if HOW == "unseeded":
        trainer.model.lm_head.weight.data += int.from_bytes(os.urandom(3)) * 1e-9
    return trainer


if HOW != "never_trains":
    recipe.build_trainer = build_trainer
    recipe.main()
loss_file = Path(sys.argv[sys.argv.index("--loss-file") + 1])
if LAST_RANK and HOW == "logs_nothing":
    loss_file.write_text("[]")
if LAST_RANK and HOW == "truncates_log":
    loss_file.write_text("[5.6, 5.")
if LAST_RANK and HOW == "writes_no_log":
    loss_file.unlink()
if LAST_RANK and HOW == "shows_environment":
    (NOTES / "environment.json").write_text(json.dumps(dict(os.environ)))
