"""python -m benchmarks.memory.fake OVERRIDE ...: one FSDP2 rank of recipe=loop, on fake tensors.

Prints the estimate and the peak that torch's FSDPMemTracker finds in the second step.
"""

import json
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from orchestrator import paths
from orchestrator.config.catalog import Catalog
from orchestrator.config.overrides import parse_overrides
from orchestrator.config.request import build_request
from orchestrator.launchers.registry import launcher_for
from orchestrator.memory.footprint import estimate_run
from orchestrator.plan.build import build_plan

_SHARED = ["recipe=loop", "device=cpu", "estimate.refuse=false", "candidate.env.SIDE=2"]


def _measure(settings: dict[str, Any]) -> int:
    sys.path.insert(0, str(paths.RECIPES))
    from lm_model import DTYPES, empty_model
    from loop_sharding import distribute

    train = settings["side"]["train"]
    dist.init_process_group("fake", rank=0, world_size=settings["world_size"], store=FakeStore())
    meshes, dtype = {"dp_shard_cp": init_device_mesh("cpu", (settings["world_size"],))}, DTYPES[train["precision"]]
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = distribute(empty_model(settings), meshes, settings, torch.device("cpu"), lambda: True)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        ids = torch.zeros(settings["micro_batch"], train["seq_len"], dtype=torch.long)
        tracker = FSDPMemTracker(model, optimizer)
        tracker.track_inputs((ids,))
        with tracker:
            for _ in range(2):
                with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                    loss = model(input_ids=ids, labels=ids, attention_mask=torch.ones_like(ids)).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                tracker.reset_mod_stats()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def main() -> None:
    request = build_request(parse_overrides([*sys.argv[1:], *_SHARED], multirun=False), Catalog())
    spec = build_plan(request, launcher_for(request.config.launcher), fetch_weights=False).pairs[0].baseline.spec
    print(json.dumps([estimate_run(spec).peak, _measure(spec.settings)]))


if __name__ == "__main__":
    main()
