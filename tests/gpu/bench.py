"""Launches on this machine's GPUs, or on several stand-in cards that share them, before one deadline."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from orchestrator.launchers.ports import free_port
from tests.support import command

HERE = Path(__file__).resolve().parent
_SECONDS_TO_STOP = 10
_MEMORY_FOR_A_RANK = 6 * 2**30
_LEAST_RANKS, _MOST_RANKS = 4, 12  # the smoke suite has a pair of four


class Unproven(Exception):
    """A check did not show what it is there to show."""


@dataclass(frozen=True)
class Bench:
    device: str
    gpus: tuple  # as twinrun finds them; none in a rehearsal on the CPU
    cores: int
    folder: Path
    deadline: float  # on the monotonic clock

    def stand_in_cards(self):
        """The variables under which twinrun finds many cards, so that its runs share the real ones."""
        if not self.gpus:
            return {}
        memory = sum(gpu.memory for gpu in self.gpus)
        count = max(_LEAST_RANKS, min(_MOST_RANKS, self.cores * 3 // 4, memory // _MEMORY_FOR_A_RANK))
        search_path = filter(None, (str(HERE / "shared_cards"), os.environ.get("PYTHONPATH")))
        return {
            "PYTHONPATH": os.pathsep.join(search_path),
            "STAND_IN_REAL": ",".join(gpu.id for gpu in self.gpus),
            "STAND_IN_COUNT": str(count),
        }

    def run(self, name, arguments, variables, seconds=None):
        """The command's exit code. Its output goes to NAME.log."""
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        if "STAND_IN_REAL" in variables:
            environment.pop("CUDA_VISIBLE_DEVICES", None)  # which names real cards
        left = self.deadline - time.monotonic() - _SECONDS_TO_STOP
        with self.log(name).open("wb") as log:
            process = subprocess.Popen(arguments, env=environment | variables, stdout=log, stderr=log)
        try:
            return process.wait(min(left, seconds or left))
        except subprocess.TimeoutExpired:
            raise Unproven(f"it ran out of time. See {self.log(name)}") from None
        finally:
            _stop(process)

    def log(self, name):
        return self.folder / f"{name}.log"

    def launch(self, suite, *overrides, variables):
        """The pairs of the suite's result.json."""
        chosen = "--config-dir", str(HERE / "conf"), f"+suite={suite}", *overrides
        code = self.run(suite, command(self.folder / suite, *chosen), variables)
        result = self.folder / suite / "result.json"
        if not result.exists():
            last_words = self.log(suite).read_text(errors="replace").strip().rpartition("\n")[2]
            raise Unproven(f"the launch ended with code {code} and no result: {last_words}")
        return json.loads(result.read_text())["pairs"]

    def can_share_a_card(self, seconds):
        """Whether two ranks on one card can sum a tensor within this time."""
        variables = self.stand_in_cards()
        if variables:
            variables["CUDA_VISIBLE_DEVICES"] = "GPU-stand-in-0,GPU-stand-in-1"
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port(set())}"]
        try:
            return (
                self.run("all_reduce", [*torchrun, str(HERE / "all_reduce.py"), self.device], variables, seconds) == 0
            )
        except Unproven:
            return False


def _stop(process):
    """Both twinrun and torchrun end their ranks when they are asked to stop."""
    process.terminate()
    try:
        process.wait(_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
