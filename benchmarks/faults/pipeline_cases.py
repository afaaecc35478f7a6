"""The pairs of the loop recipe's pipelines. `planted_pipeline.py` has each fault's mechanism, under the same name."""

import functools
import itertools
from collections.abc import Iterator

from benchmarks.faults.cases import DDP, FSDP, ONLY_FP32, PRECISIONS, TIED, TP, Case, Fault

# The baseline takes each batch in one piece, so no pair is equal in every bit.
_SHARED = (
    *("recipe=loop", "model.overrides.num_hidden_layers=5", "train.steps=4", "train.seq_len=32"),
    *("train.clip_norm=0.5", "candidate.train.grad_accum=4"),
)
_TWO = ("candidate.parallelism.pp=2",)
_GPIPE = ("candidate.parallelism.pp_schedule=gpipe",)
_INTERLEAVED = (*_TWO, "candidate.parallelism.pp_schedule=interleaved_1f1b")
_PLAIN = (*_SHARED, *TIED, *_TWO)
_fault = functools.partial(Fault, script="planted_pipeline.py")

FAULTS = (
    _fault("activations_sent_in_bf16", _PLAIN, "forward", precisions=ONLY_FP32),
    _fault("attention_mask_stays_on_the_first_stage", (*_PLAIN, "data.padding=left"), "forward"),
    _fault("labels_of_the_micro_batch_before", _PLAIN, "loss"),
    _fault("gradients_not_divided_by_the_micro_batches", _PLAIN, "gradient"),
    _fault("gradients_divided_by_the_micro_batches_twice", (*_PLAIN, *_GPIPE), "gradient"),
    _fault("last_micro_batch_dropped", _PLAIN, "gradient"),
    _fault("tied_weight_not_summed_across_stages", _PLAIN, "gradient"),
    _fault("clipping_by_one_stage_norm", _PLAIN, "clipping"),
    _fault("tied_weight_counted_twice_in_the_norm", _PLAIN, "clipping"),
    _fault("tied_copy_not_updated", _PLAIN, "update"),
    _fault("only_the_first_scheduler_of_a_rank_steps", (*_PLAIN, *_INTERLEAVED), "update", step=2),
    _fault(
        "second_stage_of_a_rank_loses_its_moments_on_resuming",
        (*_PLAIN, *_INTERLEAVED, "candidate.checkpoint.at=[2]"),
        "checkpoint",
        step=3,
    ),
)

_LAYOUTS = {
    "1f1b": _TWO,
    "gpipe": (*_TWO, *_GPIPE),
    "interleaved": _INTERLEAVED,
    "3-stages": ("candidate.parallelism.pp=3",),
    "4-stages-gpipe": ("candidate.parallelism.pp=4", *_GPIPE),
    "checkpointed": (*_TWO, "candidate.train.activation_checkpointing=true"),
    "ddp": (*_TWO, *DDP),
    "interleaved-fsdp": (*_INTERLEAVED, *FSDP),
    "gpipe-tp": (*_TWO, *_GPIPE, *TP),
}
# Seeds take turns among these.
_MODELS = {
    "tied": ("model=tiny_llama", *TIED, "train.lr=1e-4"),
    "qwen3": ("model=tiny_qwen3", "train.lr=1e-3"),
    "moe": ("model=tiny_moe", "train.lr=3e-3", "train.warmup=2"),
}


def pipeline_fault_cases(seed: int) -> Iterator[Case]:
    for fault in FAULTS:
        for precision in fault.precisions:
            yield Case(fault.name, precision, (*fault.overrides, *PRECISIONS[precision], f"train.seed={seed}"), fault)


def pipeline_cases(seed: int) -> Iterator[Case]:
    model = list(_MODELS)[seed % len(_MODELS)]
    for precision, layout in itertools.product(("fp32", "bf16"), _LAYOUTS):
        overrides = *_SHARED, *_MODELS[model], *_LAYOUTS[layout], *PRECISIONS[precision], f"train.seed={seed}"
        yield Case(f"{model} pp {layout} {seed}", precision, overrides)
