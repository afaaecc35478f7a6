"""The pairs of the benchmark. `planted.py` has each fault's mechanism, under the same name."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.overrides import format_value

DDP = ("candidate.parallelism.dp_replicate=2",)
FSDP = ("candidate.parallelism.dp_shard=2",)
TP = ("candidate.parallelism.tp=2",)
CP = ("candidate.parallelism.cp=2",)
EP = ("candidate.parallelism.ep=2",)
ACCUMULATED = ("candidate.train.grad_accum=4",)
TIED = ("model.overrides.tie_word_embeddings=true",)


@dataclass(frozen=True)
class Fault:
    name: str
    layout: tuple[str, ...]
    quantity: str  # where it truly first shows
    step: int = 1

    @property
    def overrides(self) -> list[str]:
        script = format_value(str(Path(__file__).with_name("planted.py")))
        return [*self.layout, f"candidate.recipe.path={script}", f"candidate.recipe.args=[{self.name}]"]


FAULTS = (
    Fault("each_rank_seeds_its_own_weights", FSDP, "weights"),
    Fault("tied_weights_come_apart", (*FSDP, *TIED), "weights"),
    Fault("two_shards_swapped", FSDP, "weights"),
    Fault("same_data_on_every_rank", DDP, "batch"),
    Fault("batch_skipped_late", FSDP, "batch", step=7),
    Fault("no_key_value_exchange", CP, "forward"),
    Fault("ring_blocks_merged_evenly", CP, "forward"),
    Fault("positions_restart_in_each_shard", CP, "forward"),
    Fault("rotary_buffer_rounded_to_bf16", FSDP, "forward"),
    Fault("attention_scaled_by_local_width", TP, "forward"),
    Fault("row_parallel_output_averaged", TP, "forward"),
    Fault("norm_epsilon_lost", FSDP, "forward"),
    Fault("tokens_dropped_at_capacity", (*EP, "model=tiny_moe"), "forward"),
    Fault("mean_of_rank_means", DDP, "loss"),
    Fault("labels_shifted_after_split", CP, "loss"),
    Fault("padding_counted_in_the_mean", FSDP, "loss"),
    Fault("loss_scaled_by_cp", CP, "gradient"),
    Fault("loss_divided_by_tp", TP, "gradient"),
    Fault("loss_divided_by_accumulation_twice", (*DDP, *ACCUMULATED), "gradient"),
    Fault("loss_slightly_scaled", DDP, "gradient"),
    Fault("gradients_summed_not_averaged", DDP, "gradient"),
    Fault("replicated_gradient_not_reduced", DDP, "gradient"),
    Fault("head_norm_gradient_not_reduced", (*TP, "model=tiny_qwen3"), "gradient"),
    Fault("key_value_gradients_not_returned", CP, "gradient"),
    Fault("gradients_reduced_in_bf16", DDP, "gradient"),
    Fault("first_micro_batch_lost", (*DDP, *ACCUMULATED), "gradient"),
    Fault("layer_frozen_by_mistake", DDP, "gradient"),
    Fault("last_row_of_each_shard_not_reduced", FSDP, "gradient"),
    Fault("gradients_not_zeroed", FSDP, "gradient", step=2),
    Fault("one_gradient_drifts_late", FSDP, "gradient", step=6),
    Fault("clipping_on_the_local_shard", FSDP, "clipping"),
    Fault("optimizer_holds_stale_parameters", DDP, "update"),
    Fault("weight_decay_on_norms", FSDP, "update"),
    Fault("scheduler_steps_once_per_rank", DDP, "update", step=2),
    Fault("moments_lost_late", FSDP, "update", step=5),
)

ARCHITECTURES = {
    "llama": ("model=tiny_llama",),
    "tied": ("model=tiny_llama", *TIED),
    "qwen3": ("model=tiny_qwen3",),
    "moe": ("model=tiny_moe",),
    "gpt2": ("model=tiny_gpt2",),
}
LAYOUTS = {
    "ddp": DDP,
    "fsdp": FSDP,
    "hsdp": (*DDP, *FSDP),
    "tp": TP,
    "cp": CP,
    "cp4-allgather": ("candidate.parallelism.cp=4", "candidate.parallelism.cp_comm=allgather"),
    "ep": EP,
    "fsdp-tp": (*FSDP, *TP),
    "fsdp-cp-accumulated": (*FSDP, *CP, "candidate.train.grad_accum=2"),
    "accumulated": ACCUMULATED,
    "checkpointed": ("candidate.train.activation_checkpointing=true",),
    "eager": ("candidate.model.attention=eager",),
}
# Seeds take turns among these, since a higher rate makes correct runs drift apart faster.
TRAINING = (("train.lr=1e-4",), ("train.lr=1e-3",), ("train.lr=3e-3", "train.warmup=3", "train.args.weight_decay=0.1"))

_SMOLLM = ("model=smollm_135m", "train.global_batch=2", "train.seq_len=128")
SMOLLM = {
    "fp32 correct smollm cp=2": (*_SMOLLM, *CP),
    "fp32 correct smollm dp_shard=2": (*_SMOLLM, *FSDP),
    "fp32 correct smollm tp=3": (*_SMOLLM, "candidate.parallelism.tp=3"),
    "bf16 correct smollm cp=2": (*_SMOLLM, *CP, "train.precision=bf16"),
}
