"""A checkpoint must give back, bit for bit, the weights and the optimizer state that went into it."""

from collections.abc import Iterator

import torch

from orchestrator.checks.numeric.limits import RESOLUTION
from orchestrator.checks.verdict import Check, Divergence
from orchestrator.record import files
from orchestrator.record.run import Run
from orchestrator.record.trace import ModelTensors, Step, read_file, read_step


def values_differ(saved: Step, loaded: Step, key: str) -> torch.Tensor:
    ours, theirs = (state[f"{key}.sketch"].double() for state in (saved, loaded))
    size = torch.maximum(saved[f"{key}.squares"].sqrt(), ours.norm(dim=1))  # the squares of a tiny moment underflow
    return (saved[f"{key}.bits"] != loaded[f"{key}.bits"]) | ~((theirs - ours).norm(dim=1) <= RESOLUTION * size)


def _check_restart(run: Run, step: int) -> Check:
    saved, loaded = (read_file(run.folder / files.probe_state(moment, step)) for moment in ("saved", "loaded"))
    names = list(ModelTensors.of(read_step(run.folder, 0)).parameters)

    def failure(finding: str, tensor: str | None = None) -> Check:
        return Check("checkpoint", "fail", finding, {}, Divergence(step + 1, "checkpoint", tensor), (finding,))

    if not saved.notes["keys"]:
        return Check("checkpoint", "error", f"the optimizer had no state to save at step {step}")
    for key in ("weights", *saved.notes["keys"]):
        if key != "weights" and key not in loaded.notes["keys"]:
            return failure(f"the optimizer's {key} was saved at step {step}, and is empty after loading")
        changed = values_differ(saved, loaded, key) | (saved[f"{key}.seen"] != loaded[f"{key}.seen"])
        changed |= ~(loaded[f"{key}.spread"] <= saved[f"{key}.spread"])  # a replica that got something else
        if changed.any():
            name, what = names[int(changed.nonzero()[0])], "value" if key == "weights" else f"optimizer's {key}"
            count = f"{int(changed.sum())} of {len(names)} tensors"
            return failure(f"the loaded {what} of {name} is not the one saved at step {step} ({count} differ)", name)
    kinds = ", ".join(("weights", *saved.notes["keys"]))
    return Check("checkpoint", "pass", f"{kinds} of {len(names)} tensors came back bit for bit")


def _check_audit(run: Run) -> Check:
    if not run.audit:
        return Check("state_dict", "error", "checkpoint.audit was asked for, but the script reported nothing")
    for name, problem in run.audit.items():
        if problem:
            return Check("state_dict", "fail", f"{name}: {problem}")
    return Check("state_dict", "pass", f"{len(run.audit)} comparisons of state dicts agree")


def check_restarts(*runs: Run) -> Iterator[Check]:
    restarts = [_check_restart(run, segment.spec.last_step) for run in runs for segment in run.earlier]
    audits = [_check_audit(run) for run in runs if run.spec.side.checkpoint.audit]
    for checks in (restarts, audits):
        if checks:
            yield next((check for check in checks if check.verdict != "pass"), checks[-1])
