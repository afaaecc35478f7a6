"""A rough bound on the main memory that a run needs."""

from orchestrator.plan.spec import RunSpec

_PROCESS = 400 * 2**20  # an interpreter that has imported torch and transformers


def host_memory(spec: RunSpec) -> int:
    size, layout = spec.model.size, spec.side.parallelism
    hidden, layers = size("hidden_size"), size("num_hidden_layers")
    mlp = max(size("intermediate_size") or 4 * hidden, size("num_experts") * size("moe_intermediate_size"))
    parameters = layers * hidden * (4 * hidden + 3 * mlp) + 2 * size("vocab_size") * hidden
    copies = spec.world_size // (layout.dp_shard * layout.tp * layout.cp)
    if spec.device == "cuda":
        return spec.world_size * 4 * _PROCESS + 4 * parameters * copies
    tokens = spec.side.train.global_batch // spec.side.train.grad_accum * spec.side.train.seq_len
    kept_layers = 1 if spec.side.train.activation_checkpointing else layers
    activations = 4 * tokens * (kept_layers * (10 * hidden + 3 * mlp) + 3 * size("vocab_size"))
    return spec.world_size * _PROCESS + 16 * parameters * copies + activations
