"""What the launches must show. Each function returns its figures, or raises `Unproven`."""

import json

from orchestrator.report.words import KNOWN, state
from tests.gpu.bench import Unproven
from tests.gpu.digested import DIGEST

ESTIMATE_TOLERANCE = 0.1
SIDES = ("baseline", "candidate")


def select(pairs, *groups):
    chosen = [pair for pair in pairs if pair["group"] in groups]
    if missing := set(groups) - {pair["group"] for pair in chosen}:
        raise Unproven(f"the launch has no pair of {min(missing)}")
    return chosen


def passed(pairs, device):
    """Every pair passed, or failed just as it is known to, and its ranks were seen on this device."""
    if not pairs:
        raise Unproven("no pair ran")
    for pair in pairs:
        if state(pair) not in ("pass", KNOWN):
            raise Unproven(f"{pair['name']}: {pair['verdict']}: {pair['reason']}")
        for seen in (pair[side]["observed"] for side in SIDES):
            if seen["device"] != device:
                raise Unproven(f"{pair['name']} ran on {seen['device']}")
            if device == "cuda" and seen["world_size"] > 1 and "nccl" not in seen["backend"]:
                raise Unproven(f"{pair['name']} ran over {seen['backend']}")
    return f"{len(pairs)} of {len(pairs)} pairs as expected"


def group_passed(pairs, device, group):
    return passed(select(pairs, group), device)


def no_false_alarm(pairs, device, precision):
    chosen = select(pairs, "grad_accum_equivalence", "activation_checkpointing")
    chosen = [pair for pair in chosen if pair["axes"]["train.precision"] == precision]
    return f"{passed(chosen, device)}; {chosen[0]['reason']}"


def _bits(folder, side):
    run = folder / side["dir"]
    return json.loads((run / "losses.json").read_text()), (run / "output" / DIGEST).read_text()


def probe_changes_no_bit(pairs, device, folder):
    (probed,), (plain,) = select(pairs, "with_probe"), select(pairs, "without_probe")
    passed([probed, plain], device)
    for side in SIDES:
        if _bits(folder, probed[side]) != _bits(folder, plain[side]):
            raise Unproven(f"the {side}'s losses or final weights differ with the probe on")
    on, off = probed["baseline"], plain["baseline"]
    return (
        f"equal losses and weights; a step takes {off['step_seconds'] * 1e3:.0f} ms without it and "
        f"{on['step_seconds'] * 1e3:.0f} ms with it, and the peak is {off['peak_memory_bytes'] / 2**20:.0f} and "
        f"{on['peak_memory_bytes'] / 2**20:.0f} MiB"
    )


def fp8(pairs, device, *, real):
    chosen = select(pairs, "fp8_equivalence")
    figures = passed(chosen, device)
    if any(pair["candidate"]["observed"]["fp8"]["emulated"] == real for pair in chosen):
        raise Unproven(f"the kernels were to be {'real' if real else 'emulated'}")
    return f"{figures}, with {'real' if real else 'emulated'} kernels"


def estimate_errors(pairs, device):
    """By how much the estimate is above each run's peak, as a share of that peak."""
    chosen = select(pairs, "memory")
    passed(chosen, device)
    return [
        pair[side]["estimated_memory_bytes"] / pair[side]["peak_memory_bytes"] - 1 for pair in chosen for side in SIDES
    ]


def estimate(pairs, device):
    errors = estimate_errors(pairs, device)
    figures = f"the estimates are off by {', '.join(f'{error:+.1%}' for error in errors)}"
    if device == "cpu":
        return f"{figures}, which is not judged: on a CPU the peak is the whole process's"
    if max(map(abs, errors)) > ESTIMATE_TOLERANCE:
        raise Unproven(f"{figures}, and {ESTIMATE_TOLERANCE:.0%} is allowed")
    return figures
