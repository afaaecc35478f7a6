"""python -m tests.gpu: proves on this machine's GPUs what no CPU can, and prints the figures."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch

from orchestrator.config.schema import LauncherConfig
from orchestrator.plan.machine import this_machine
from tests.gpu import claims
from tests.gpu.bench import HERE, Bench, Unproven
from tests.support import setting

_SECONDS = 520
_SECONDS_FOR_NCCL = 60


class Tally:
    def __init__(self):
        self.failures = 0

    def attempt(self, title, action, *arguments, **options):
        """What the action returns, or None once its failure has been printed."""
        try:
            return action(*arguments, **options)
        except Unproven as reason:
            self.failures += 1
            print(f"FAIL     {title}: {reason}", flush=True)
            return None

    def claim(self, title, check, *arguments, **options):
        if figures := self.attempt(title, check, *arguments, **options):
            print(f"pass     {title}: {figures}", flush=True)


def _overrides(bench):
    return ["device=cuda"] if bench.gpus else ["device=cpu"]


def _small_in_rehearsal(bench):
    return [] if bench.gpus else ["model=tiny_llama", "train.seq_len=50"]


def check_probe(bench, tally):
    """On the real cards, as twinrun finds them, so that each timed run has one to itself."""
    overrides = *_overrides(bench), *_small_in_rehearsal(bench), setting("recipe.path", HERE / "digested.py")
    if pairs := tally.attempt("the probe", bench.launch, "gpu_probe", *overrides, variables={}):
        tally.claim(
            "the probe changes no bit", claims.probe_changes_no_bit, pairs, bench.device, bench.folder / "gpu_probe"
        )


def check_one_rank(bench, tally):
    overrides = *_overrides(bench), *_small_in_rehearsal(bench)
    pairs = tally.attempt("one rank", bench.launch, "gpu_one_rank", *overrides, variables=bench.stand_in_cards())
    if not pairs:
        return
    for precision in ("fp32", "bf16", "fp16") if bench.gpus else ("fp32", "bf16"):
        tally.claim(f"no false alarm in {precision}", claims.no_false_alarm, pairs, bench.device, precision)
    has_fp8 = bool(bench.gpus) and torch.cuda.get_device_capability() >= (8, 9)
    tally.claim("fp8", claims.fp8, pairs, bench.device, real=has_fp8)
    tally.claim("compile", claims.group_passed, pairs, bench.device, "compile_equivalence")
    tally.claim("resume", claims.group_passed, pairs, bench.device, "resume")
    tally.claim("memory", claims.estimate, pairs, bench.device)


def check_several_ranks(bench, tally):
    if len(bench.gpus) > 1:  # a pair that needs more cards than there are goes to the CPU, and does not count
        title, overrides, variables = f"the smoke suite on {len(bench.gpus)} GPUs", ["device=auto"], {}
    elif bench.can_share_a_card(_SECONDS_FOR_NCCL):
        title, overrides, variables = "the smoke suite on one device", _overrides(bench), bench.stand_in_cards()
    else:
        print(f"not run  the smoke suite: two ranks could not share the card. See {bench.log('all_reduce')}")
        return
    if pairs := tally.attempt(title, bench.launch, "smoke", *overrides, variables=variables):
        if len(bench.gpus) > 1:
            pairs = [
                pair for pair in pairs if not pair["candidate"] or pair["candidate"]["world_size"] <= len(bench.gpus)
            ]
        tally.claim(title, claims.passed, pairs, bench.device)


def _gpus(machine):
    """The free cards of one model. Without any, the program ends."""
    if not torch.cuda.is_available():
        sys.exit(
            f"test-gpu needs a GPU, and torch {torch.__version__} in {sys.executable} sees none. Nothing was tested."
        )
    if not machine.gpus:
        sys.exit(f"test-gpu needs a free GPU: {machine.driver_error or 'twinrun finds none'}. Nothing was tested.")
    return machine.gpus


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="take the same steps on the CPU, to test this program")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="the time for everything")
    options, began = parser.parse_args(), time.monotonic()
    machine = this_machine(LauncherConfig())
    gpus = () if options.rehearse else _gpus(machine)
    folder = Path(tempfile.mkdtemp(prefix="twinrun-test-gpu-"))
    bench, tally = Bench("cuda" if gpus else "cpu", gpus, machine.cores, folder, began + options.seconds), Tally()
    hardware = f"{len(gpus)} x {gpus[0].description}" if gpus else "A rehearsal, which proves nothing about GPUs"
    print(f"{hardware}; {machine.cores} cores; torch {torch.__version__}. Reports and logs: {folder}", flush=True)
    for check in (check_probe, check_one_rank, check_several_ranks):
        check(bench, tally)
    print(f"{tally.failures} failed, in {time.monotonic() - began:.0f} s")
    return 1 if tally.failures else 0


if __name__ == "__main__":
    sys.exit(main())
