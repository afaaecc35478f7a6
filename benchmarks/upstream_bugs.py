"""python -m benchmarks.upstream_bugs [NAME ...] [KEY=VALUE ...]: `shrink` on each known bug, from a large pair.

Exits 1 if a pair does not shrink, keeps a setting that its bug does not need, or gets no repro.py.
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.pairs import launch_pairs
from orchestrator import paths
from orchestrator.config.overrides import format_override
from orchestrator.store import output

_NEEDLESS = (
    "model.overrides.num_hidden_layers=4",
    "train.seq_len=128",
    "train.global_batch=16",
    "train.steps=6",
    "train.warmup=1",
    "train.args.weight_decay=0.1",
)
_QWEN, _CP = "model=tiny_qwen3", "candidate.parallelism.cp=2"


@dataclass(frozen=True)
class Bug:
    causes: tuple[str, ...]  # the overrides that should be left
    needless: tuple[str, ...]  # which come after the causes, and so may enlarge them


BUGS = {
    "cp_left_padding": Bug((_CP, "data.padding=left"), (_QWEN, "candidate.parallelism.dp_shard=2")),
    "cp_packing": Bug((_CP, "data.packing=true"), ("candidate.train.grad_accum=2",)),
    "fsdp2_dropout": Bug(
        (
            "parallelism.dp_shard=2",
            "model.overrides.attention_dropout=0.1",
            "candidate.train.activation_checkpointing=true",
        ),
        (_QWEN, "train.grad_accum=2"),
    ),
    "fsdp1_resume": Bug(
        ("parallelism.dp_shard=2", "fsdp.version=1", "candidate.checkpoint.at=[1]"),
        (_QWEN, "candidate.checkpoint.at=[3]"),
    ),
    "label_smoothing": Bug(
        ("candidate.parallelism.dp_shard=2", "train.args.label_smoothing_factor=0.1"),
        (_QWEN, "train.activation_checkpointing=true"),
    ),
    "router_loss": Bug(
        ("model=tiny_moe", "model.overrides.output_router_logits=true", "candidate.train.grad_accum=2"),
        ("candidate.train.grad_accum=4", "candidate.train.activation_checkpointing=true"),
    ),
}


def _cpu_seconds() -> float:
    """Of the processes that this one has started and that have ended."""
    times = os.times()
    return times.children_user + times.children_system


def _shrink(name: str, launched: Path) -> tuple[str, bool]:
    """The bug's row of the table, and whether all is as it should be."""
    folder, began, cpu_before = launched / "shrunk" / name, time.monotonic(), _cpu_seconds()
    command = [sys.executable, str(paths.PACKAGE.parent / "launch.py"), "shrink", str(launched)]
    if subprocess.run([*command, "--pair", name, format_override("output_dir", str(folder))]).returncode:
        return f"| {name} | not shrunk | | | |", False
    took = f"{time.monotonic() - began:.0f} s, {_cpu_seconds() - cpu_before:.0f} s of CPU"
    found = json.loads((folder / output.SHRUNK).read_text())
    left = [line for setting in found["needed"] for line in setting["overrides"]]
    lines = len((folder / found["repro"]).read_text().splitlines()) if found["repro"] else None
    row = f"| {name} | `{' '.join(left)}` | {found['trials']} | {took} | {lines or found['no_repro']} |"
    return row, bool(lines) and set(left) == set(BUGS[name].causes)


def main() -> int:
    overrides = [word for word in sys.argv[1:] if "=" in word]
    names = [word for word in sys.argv[1:] if "=" not in word] or list(BUGS)
    if not set(names) <= BUGS.keys():
        raise SystemExit(f"The bugs are: {', '.join(BUGS)}")
    pairs = {name: (*BUGS[name].causes, *_NEEDLESS, *BUGS[name].needless) for name in names}
    launched = launch_pairs("upstream-bugs", pairs, overrides).folder
    rows, good = zip(*(_shrink(name, launched) for name in names), strict=True)
    print("\n| bug | what is left | trials | time | lines of repro.py |\n|---|---|---|---|---|", *rows, sep="\n")
    return 0 if all(good) else 1


if __name__ == "__main__":
    raise SystemExit(main())
