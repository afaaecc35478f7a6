"""python -m benchmarks.memory [KEY=VALUE ...]: the estimate's error and speed. Add device=cuda for your GPUs."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.memory.cases import LARGE, PIPELINES, SMALL, ZERO
from benchmarks.memory.real import measure_small
from orchestrator import paths

_SEARCH = "model=deepseek_v3 train.seq_len=4096 train.precision=bf16 estimate.devices=2048 estimate.device_gb=80"
_TIMED = {
    "`--help`": "--help",
    "one estimate": "estimate model=llama3_8b parallelism.dp_shard=8 train.seq_len=8192",
    "DeepSeek-V3 on 2,048 devices": f"estimate {_SEARCH}",
    "the same by Megatron's accounting": f"estimate {_SEARCH} estimate.accounting=megatron",
}


def _measure_large(length: int, options: str) -> tuple[int, int]:
    rows = next(re.finditer(r"dp_shard=(\d+)", options))[1]
    overrides = ["model=llama3_8b", f"train.seq_len={length}", f"train.global_batch={rows}", *options.split()]
    command = [sys.executable, "-m", "benchmarks.memory.fake", *overrides]
    estimate, peak = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    return estimate, peak


def _seconds(arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        command = [sys.executable, str(paths.PACKAGE.parent / "launch.py"), *arguments.split()]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - began


def main() -> None:
    found = measure_small([*SMALL, *PIPELINES, *ZERO], sys.argv[1:] or ["device=cpu"])
    found |= {f"Llama-3-8B, {length}, {options}": _measure_large(length, options) for length, options in LARGE}
    print("\n| configuration | estimate, MiB | measured, MiB | error |\n|---|---|---|---|")
    for name, (estimate, peak) in found.items():
        print(f"| {name} | {estimate / 2**20:,.1f} | {peak / 2**20:,.1f} | {estimate / peak - 1:+.1%} |")
    errors = [abs(estimate / peak - 1) for estimate, peak in found.values()]
    print(f"\n{len(errors)} configurations: median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")
    times = {name: _seconds(arguments) for name, arguments in _TIMED.items()}
    print("\n| command | time | against `--help` |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds:.2f} s | {seconds / times['`--help`']:.0f}x |")


if __name__ == "__main__":
    main()
