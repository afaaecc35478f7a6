"""Either recipe under torch's MemTracker. Each rank writes the peak of its live tensors after the first step."""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed._tools.mod_tracker import ModTracker
from torch.optim.optimizer import register_optimizer_step_post_hook

PEAK = "peak-{rank}.json"


class NoModules(ModTracker):
    """Keeps no account by module, which cannot follow the passes of a pipeline."""

    def __enter__(self) -> "NoModules":
        return self

    def __exit__(self, *args: object) -> None:
        pass


def _argument(name: str) -> Path:
    return Path(sys.argv[sys.argv.index(name) + 1])


def main() -> None:
    side = json.loads(_argument("--settings").read_text())["side"]
    tracker = MemTracker()
    if side["parallelism"]["pp"] > 1:
        tracker._mod_tracker = NoModules()
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "recipes"))
    recipe = importlib.import_module(side["recipe"]["name"])
    backward, stepped = torch.Tensor.backward, set()

    def backward_and_forget(*args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        tracker.reset_mod_stats()  # it refuses to see a model twice

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer not in stepped:  # what loading needs is no part of a step
            stepped.add(optimizer)
            tracker._peak_mem.clear()

    torch.Tensor.backward = backward_and_forget  # type: ignore[method-assign]
    register_optimizer_step_post_hook(after_step)
    with tracker:
        recipe.main()
    peak = max(
        found["Total"] for device, found in tracker.get_tracker_snapshot("peak").items() if device.type != "meta"
    )
    _argument("--output-dir").mkdir(exist_ok=True)
    (_argument("--output-dir") / PEAK.format(rank=os.environ.get("RANK", 0))).write_text(json.dumps(peak))


if __name__ == "__main__":
    main()
