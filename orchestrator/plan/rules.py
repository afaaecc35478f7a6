"""Which runs cannot exist. Each rule yields a reason that names the key and the mend."""

from collections.abc import Iterator

from orchestrator.plan.spec import RunSpec

_BYTE_VOCABULARY = 258


def _batch(spec: RunSpec) -> Iterator[str]:
    layout, train = spec.side.parallelism, spec.side.train
    pieces = layout.data_ranks * train.grad_accum
    if train.global_batch % pieces:
        yield (
            f"train.global_batch={train.global_batch} does not divide into {layout.data_ranks} data-parallel ranks x "
            f"{train.grad_accum} accumulation steps. Make it a multiple of {pieces}."
        )
    if layout.cp > 1 and train.seq_len % (2 * layout.cp):
        yield f"train.seq_len={train.seq_len} is not a multiple of 2 x parallelism.cp = {2 * layout.cp}. Make it one."


def _model(spec: RunSpec) -> Iterator[str]:
    layout, size = spec.side.parallelism, spec.model.size
    if layout.ep > 1 and not size("num_experts"):
        yield f"parallelism.ep={layout.ep} needs a model with experts, such as model=tiny_moe."
    if layout.cp > 1 and not spec.architecture.has_self_attn:
        kind = spec.model.config["model_type"]
        yield f"parallelism.cp={layout.cp}: accelerate needs attention layers named self_attn, and {kind} has none."
    for axis, ranks in (("tp", layout.tp), ("ep", layout.ep)):
        if ranks > 1 and not spec.architecture.has_plan(axis):
            yield f"parallelism.{axis}={ranks}: transformers has no {axis} plan for {spec.model.config['model_type']}."
    for axis, ranks, field, what in (
        ("tp", layout.tp, "num_attention_heads", "attention heads"),
        ("tp", layout.tp, "num_key_value_heads", "key/value heads"),
        ("ep", layout.ep, "num_experts", "experts"),
    ):
        if size(field) % ranks:
            divisors = ", ".join(str(count) for count in range(1, size(field) + 1) if size(field) % count == 0)
            yield f"parallelism.{axis}={ranks} does not divide the model's {size(field)} {what}. Use one of {divisors}."
    if 0 < size("n_positions") < spec.side.train.seq_len:
        yield f"train.seq_len={spec.side.train.seq_len} is more than the model's {size('n_positions')} positions."


def _data(spec: RunSpec) -> Iterator[str]:
    vocabulary, documents = spec.model.size("vocab_size"), spec.documents
    if documents and 0 < vocabulary <= documents.largest_id:
        yield f"data.path holds token id {documents.largest_id}, but the model has {vocabulary} tokens."
    if spec.model.tokenizer is None and 0 < vocabulary < _BYTE_VOCABULARY and (not documents or documents.has_text):
        yield (
            f"The model has no tokenizer, and its {vocabulary} tokens are too few to read text as bytes "
            f"({_BYTE_VOCABULARY}). Give token ids in data.path."
        )
    if spec.side.data.packing and spec.side.data.padding == "left":
        yield "data.padding=left does nothing with data.packing=true, which pads no row. Set one of them."


def _device(spec: RunSpec) -> Iterator[str]:
    train, model = spec.side.train, spec.side.model
    if spec.device == "cpu" and train.precision == "fp16":
        yield "train.precision=fp16 needs CUDA. Use bf16 on a CPU."
    if spec.device == "cpu" and model.attention not in ("sdpa", "eager"):
        yield f"model.attention={model.attention} needs CUDA. Use sdpa or eager on a CPU."
    if model.dtype == "bf16" and train.precision != "bf16":
        yield "model.dtype=bf16 computes in bf16. Set train.precision=bf16 too."


def _trainer(spec: RunSpec) -> Iterator[str]:
    side, layout = spec.side, spec.side.parallelism
    for key, asked in (("parallelism.fp8", layout.fp8), ("train.compile", side.train.compile)):
        if asked:
            yield f"recipe=trainer cannot honour {key}=true. Turn it off."
    if side.fsdp.version == 1:
        yield "recipe=trainer cannot honour fsdp.version=1. Use 2."
    if layout.cp > 1 and layout.tp * layout.ep > 1:
        yield "The Trainer cannot combine parallelism.cp with tp or ep. Set one of them to 1."
    if layout.cp > 1 and side.model.attention != "sdpa":
        yield f"parallelism.cp needs model.attention=sdpa, not {side.model.attention}."
    if layout.cp > 1 and layout.dp_replicate > 1 and layout.dp_shard == 1:
        yield "accelerate combines parallelism.cp with dp_replicate only when dp_shard is above 1. Use dp_shard."
    if side.fsdp.version and layout.world_size > 1 and layout.dp_shard * layout.cp == 1:
        yield "fsdp.version is set, but the layout has no ranks to shard over. Raise parallelism.dp_shard."
    spread = layout.dp_shard * layout.tp
    if layout.ep > 1 and spread > 1 and (spread % layout.ep or layout.ep % layout.tp):
        yield f"parallelism.ep={layout.ep} must be a multiple of tp={layout.tp} and divide dp_shard x tp = {spread}."
    if spec.accelerate_fsdp and side.model.dtype != "fp32":
        yield f"accelerate's FSDP keeps its weights in fp32, so it cannot honour model.dtype={side.model.dtype}."


def impossibilities(spec: RunSpec) -> Iterator[str]:
    yield from _trainer(spec)
    yield from _model(spec)
    yield from _batch(spec)
    yield from _data(spec)
    yield from _device(spec)
