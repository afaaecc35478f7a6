"""The configurations that are measured. `narrow` models are mostly activations, and `wide` ones mostly weights."""

_SIZES = {
    "narrow": "hidden_size:128,intermediate_size:448,vocab_size:1024,num_hidden_layers:3",
    "wide": "hidden_size:512,intermediate_size:1792,vocab_size:4096,num_hidden_layers:4",
}
_LATENT = "q_lora_rank:96,kv_lora_rank:64,qk_nope_head_dim:32,qk_rope_head_dim:16,v_head_dim:32,num_key_value_heads:8"
_FAMILIES = {
    "llama": "",
    "tied llama": "tie_word_embeddings:true",
    "mistral": "model_type:mistral",
    "qwen2": "model_type:qwen2",
    "qwen3": "model_type:qwen3,head_dim:32",
    "mixtral": "model_type:mixtral,num_local_experts:4",
    "qwen3_moe": "model_type:qwen3_moe,num_experts:8,num_experts_per_tok:2,moe_intermediate_size:192",
    "deepseek_v3": f"model_type:deepseek_v3,{_LATENT},n_routed_experts:8,num_experts_per_tok:2,n_group:2,topk_group:1,"
    "moe_intermediate_size:192,first_k_dense_replace:1",
}
_OPTIONS = {
    "bf16": "train.precision=bf16",
    "bf16 weights": "train.precision=bf16 model.dtype=bf16",
    "fp8": "train.precision=bf16 parallelism.fp8=true",
    "loop": "recipe=loop",
    "ddp": "parallelism.dp_replicate=2",
    "fsdp": "parallelism.dp_shard=2",
    "fsdp 4": "parallelism.dp_shard=4",
    "hsdp": "parallelism.dp_replicate=2 parallelism.dp_shard=2",
    "no reshard": "fsdp.reshard_after_forward=false",
    "tp": "parallelism.tp=2",
    "cp": "parallelism.cp=2",
    "cp 4 allgather": "parallelism.cp=4 parallelism.cp_comm=allgather",
    "ep": "parallelism.ep=2",
    "pp": "recipe=loop parallelism.pp=2 train.grad_accum=4",
    "pp 3": "recipe=loop parallelism.pp=3 train.grad_accum=6",
    "gpipe": "parallelism.pp_schedule=gpipe",
    "interleaved": "parallelism.pp_schedule=interleaved_1f1b",
    "accumulated": "train.grad_accum=2",
    "synced": "train.sync_each_micro_batch=true",
    "checkpointed": "train.activation_checkpointing=true",
    "eager": "model.attention=eager",
    "sgd": "train.optimizer=sgd",
    **{f"zero {stage}": f"parallelism.zero={stage} parallelism.dp_shard=2" for stage in (1, 2, 3)},
}
# A size, a family, the length of a row, and options.
SMALL = [
    ("narrow", "llama", 256),
    ("narrow", "llama", 1024, "bf16"),
    ("narrow", "llama", 512, "checkpointed"),
    ("narrow", "llama", 256, "eager"),
    ("narrow", "llama", 256, "fp8"),
    ("narrow", "llama", 512, "cp"),
    ("narrow", "llama", 1024, "cp 4 allgather", "checkpointed"),
    ("narrow", "llama", 512, "loop", "fsdp", "tp", "cp"),
    ("narrow", "tied llama", 256, "fsdp", "bf16"),
    ("narrow", "mistral", 256, "tp"),
    ("narrow", "mistral", 256, "bf16", "eager", "checkpointed"),
    ("narrow", "qwen2", 256, "ddp", "accumulated"),
    ("narrow", "qwen3", 256, "bf16"),
    ("narrow", "qwen3", 256, "loop", "tp", "bf16 weights"),
    ("narrow", "mixtral", 256),
    ("narrow", "qwen3_moe", 256, "ep"),
    ("narrow", "qwen3_moe", 256, "fsdp", "bf16", "checkpointed"),
    ("narrow", "deepseek_v3", 256),
    ("narrow", "deepseek_v3", 256, "fsdp", "bf16"),
    ("wide", "llama", 32),
    ("wide", "llama", 32, "loop"),
    ("wide", "llama", 32, "sgd", "accumulated"),
    ("wide", "llama", 32, "fsdp"),
    ("wide", "llama", 32, "fsdp 4", "bf16"),
    ("wide", "llama", 32, "fsdp", "accumulated"),
    ("wide", "llama", 32, "fsdp", "accumulated", "synced"),
    ("wide", "llama", 32, "fsdp", "fp8"),
    ("wide", "llama", 128, "loop", "fsdp 4", "checkpointed"),
    ("wide", "llama", 32, "loop", "ddp", "tp"),
    ("wide", "tied llama", 32, "ddp"),
    ("wide", "tied llama", 32, "fsdp 4"),
    ("wide", "mistral", 32, "hsdp"),
    ("wide", "qwen2", 32, "fsdp", "tp"),
    ("wide", "qwen2", 64, "bf16", "checkpointed"),
    ("wide", "qwen3", 128, "fsdp", "no reshard"),
    ("wide", "mixtral", 32, "fsdp", "ep"),
    ("wide", "qwen3_moe", 32, "fsdp 4"),
    ("wide", "deepseek_v3", 32, "tp"),
]
ZERO = [
    ("narrow", "llama", 512, "zero 1"),
    ("narrow", "qwen3", 512, "zero 3", "bf16"),
    ("wide", "llama", 32, "zero 1", "accumulated"),
    ("wide", "llama", 32, "zero 1", "bf16"),
    ("wide", "llama", 32, "zero 2"),
    ("wide", "tied llama", 256, "zero 2", "bf16", "accumulated"),
    ("wide", "llama", 32, "zero 3"),
    ("wide", "llama", 256, "zero 3", "bf16", "checkpointed"),
]
PIPELINES = [
    ("narrow", "llama", 256, "pp"),
    ("narrow", "llama", 256, "pp", "gpipe", "bf16"),
    ("narrow", "qwen3", 256, "pp 3", "checkpointed"),
    ("narrow", "qwen3_moe", 128, "pp", "gpipe"),
    ("narrow", "mistral", 128, "pp", "tp"),
    ("wide", "llama", 32, "pp"),
    ("wide", "llama", 128, "pp", "interleaved"),
    ("wide", "tied llama", 32, "pp", "ddp"),
    ("wide", "llama", 32, "pp", "fsdp"),
    ("wide", "tied llama", 64, "pp", "interleaved", "fsdp", "bf16"),
]
# Llama-3-8B on fake tensors, through recipe=loop's own sharding: the length of a row, and options.
LARGE = [
    (8192, "parallelism.dp_shard=8 train.precision=bf16"),
    (8192, "parallelism.dp_shard=8 train.precision=bf16 train.activation_checkpointing=true"),
    (2048, "parallelism.dp_shard=64"),
    (4096, "parallelism.dp_shard=16 train.precision=bf16 fsdp.reshard_after_forward=false"),
]


def small_overrides(size: str, family: str, length: int, *options: str) -> list[str]:
    """Two rows in each micro-batch."""
    chosen = [override for option in options for override in _OPTIONS[option].split()]
    rows = 2
    for override in chosen:
        key, _, value = override.partition("=")
        rows *= int(value) if key.endswith(("dp_replicate", "dp_shard", "grad_accum")) else 1
    fields = ",".join(filter(None, (_SIZES[size], _FAMILIES[family])))
    return [f"model.overrides={{{fields}}}", f"train.seq_len={length}", f"train.global_batch={rows}", *chosen]
