"""On PYTHONPATH, it steps into a cluster's runs before they have spent seconds on importing torch.

GATE_EARLY lists the attempts whose nodes wait at trivial.py's gate, before they start their ranks.
With NOTE_GPUS set to a folder, each rank notes there which GPUs it can see, and ends.
"""

import os
import sys
import time
from pathlib import Path

arguments = sys.orig_argv
is_launcher = "accelerate.commands.launch" in arguments
is_rank = not is_launcher and any(argument.endswith("worker/entry.py") for argument in arguments)

if is_launcher and Path(arguments[-1]).name in os.environ.get("GATE_EARLY", ""):
    Path(os.environ["GATE"], f"waiting-{os.environ['SLURM_PROCID']}-{os.getpid()}").touch()
    while not Path(os.environ["GATE"], "open").exists():
        time.sleep(0.2)
if is_rank and "NOTE_GPUS" in os.environ:
    note = f"{os.environ.get('RANK', 0)} of {os.environ.get('WORLD_SIZE', 1)}"
    Path(os.environ["NOTE_GPUS"], note).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    os._exit(0)
