"""The pairs of DeepSpeed's ZeRO under the Trainer. `planted_zero.py` has each fault's mechanism."""

import itertools
from collections.abc import Iterator

from benchmarks.faults.cases import ARCHITECTURES, ONLY_BF16, TRAINING, Case, Fault, seeded_case

_SCRIPT = "planted_zero.py"
_ACCUMULATED = "candidate.train.grad_accum=2"
_RESUMED = "candidate.checkpoint.at=[2]"
_STEPS = "train.steps=5"


def _zero(stage: int, ranks: int = 2) -> tuple[str, ...]:
    return f"candidate.parallelism.zero={stage}", f"candidate.parallelism.dp_shard={ranks}", _STEPS


ZERO_FAULTS = (
    Fault("updated_partitions_not_gathered", _zero(1), "forward", step=2, script=_SCRIPT),
    Fault("only_the_last_micro_batch_survives", (*_zero(2), _ACCUMULATED), "gradient", script=_SCRIPT),
    Fault("stage_3_sums_its_gradients", _zero(3), "gradient", script=_SCRIPT),
    Fault("clipping_by_one_partitions_norm", _zero(2), "clipping", script=_SCRIPT),
    Fault("one_partition_not_updated", _zero(1), "update", script=_SCRIPT),
    Fault("master_weights_rounded_at_each_step", _zero(2), "update", precisions=ONLY_BF16, script=_SCRIPT),
    Fault("master_weights_lost_on_resuming", (*_zero(2), _RESUMED), "checkpoint", 3, ONLY_BF16, _SCRIPT),
    Fault("one_ranks_moments_lost_on_resuming", (*_zero(3), _RESUMED), "checkpoint", step=3, script=_SCRIPT),
)
_VARIANTS = {
    "plain": (),
    "accumulated": (_ACCUMULATED,),
    "checkpointed": ("candidate.train.activation_checkpointing=true",),
    "resumed": (_RESUMED,),
    "4-ranks": ("candidate.parallelism.dp_shard=4",),
}


def zero_fault_cases(seed: int) -> Iterator[Case]:
    for fault in ZERO_FAULTS:
        for precision in fault.precisions:
            yield seeded_case(fault.name, precision, seed, tuple(fault.overrides), fault)


def zero_cases(seed: int) -> Iterator[Case]:
    """Each stage of each of three architectures. The seeds take turns among the architectures and the variants."""
    models, variants = list(ARCHITECTURES), list(_VARIANTS)
    for number, (precision, offset, stage) in enumerate(itertools.product(("fp32", "bf16"), range(3), (1, 2, 3))):
        model, variant = models[(3 * seed + offset) % len(models)], variants[(seed + number) % len(variants)]
        overrides = *ARCHITECTURES[model], *_zero(stage), *_VARIANTS[variant], *TRAINING[seed % len(TRAINING)]
        yield seeded_case(f"{model} zero={stage} {variant} {seed}", precision, seed, overrides)
