"""python -m benchmarks.logs: `compare` on logs of a million steps, beside its own start-up."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator import paths

STEPS = 1_000_000
FORMATS: dict[str, Callable[[list[tuple[int, float]]], str]] = {
    "a JSON list": lambda rows: json.dumps([loss for _, loss in rows]),
    "JSON Lines": lambda rows: "".join(f'{{"step": {step}, "loss": {loss}, "lr": 0.001}}\n' for step, loss in rows),
    "trainer_state.json": lambda rows: json.dumps(
        {"log_history": [{"step": step, "loss": loss, "epoch": 0.5} for step, loss in rows]}
    ),
    "CSV": lambda rows: "step,loss,lr\n" + "".join(f"{step},{loss},0.001\n" for step, loss in rows),
    "torchtitan's text": lambda rows: "".join(f"{step} {loss}\n" for step, loss in rows),
}


def _seconds(text: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for name in "ab":
            Path(folder, name).write_text(text)
        began = time.monotonic()
        command = [sys.executable, str(paths.PACKAGE.parent / "launch.py"), "compare", "a", "b"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - began


def main() -> None:
    draw = random.Random(0).random
    rows = [(step, round(2 + draw(), 6)) for step in range(1, STEPS + 1)]
    start_up = _seconds(FORMATS["CSV"](rows[:10]))
    print(f"| format | two logs of {STEPS:,} steps | against ten steps ({start_up:.1f} s) |\n|---|---|---|")
    for name, write in FORMATS.items():
        seconds = _seconds(write(rows))
        print(f"| {name} | {seconds:.1f} s | {seconds / start_up:.1f}x |")


if __name__ == "__main__":
    main()
