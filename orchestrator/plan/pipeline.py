"""Which pipelines the loop recipe can run."""

from collections.abc import Iterator

from orchestrator.plan.spec import RunSpec

# transformers declares no plan for these, although each of their layers needs only the output of the one before.
_WITHOUT_A_PLAN = ("gpt2", "mlp")


def _micro_batches(spec: RunSpec) -> Iterator[str]:
    layout, count = spec.side.parallelism, spec.side.train.grad_accum
    schedule = f"parallelism.pp_schedule={layout.pp_schedule}"
    rounds = count // layout.pp
    if layout.pp_schedule != "gpipe" and count < layout.pp:
        yield (
            f"{schedule} needs at least as many micro-batches as parallelism.pp={layout.pp}, and "
            f"train.grad_accum={count} is their number. Raise it, or use gpipe."
        )
    elif layout.pp_schedule == "interleaved_1f1b" and count % rounds:
        yield (
            f"{schedule} cannot deal train.grad_accum={count} micro-batches into {rounds} equal rounds. "
            f"Make it a multiple of parallelism.pp={layout.pp}."
        )


def _model(spec: RunSpec) -> Iterator[str]:
    assert spec.architecture
    layout, kind = spec.side.parallelism, spec.model.config["model_type"]
    layers = spec.model.size("num_hidden_layers") or spec.architecture.defaults.get("num_hidden_layers")
    if not (spec.architecture.has_plan("pp") or kind in _WITHOUT_A_PLAN):
        yield f"parallelism.pp={layout.pp}: transformers has no pp plan for {kind}."
    if layers and layout.stages > layers:
        interleaved = f" with {layout.pp_schedule}" if layout.stages > layout.pp else ""
        yield (
            f"parallelism.pp={layout.pp}{interleaved} makes {layout.stages} stages, but the model has {layers} "
            "layers, and each stage needs one. Use fewer stages, or raise model.overrides.num_hidden_layers."
        )


def _combinations(spec: RunSpec) -> Iterator[str]:
    side = spec.side
    for asked, key in (
        (side.parallelism.cp > 1, "parallelism.cp"),
        (side.fsdp.version == 1, "fsdp.version=1"),
        (side.fsdp.wrap == "size", "fsdp.wrap=size"),
        (side.fsdp.state_dict_type == "full", "fsdp.state_dict_type=full"),
        (side.checkpoint.audit, "checkpoint.audit"),
        (side.train.optimizer_in_backward, "train.optimizer_in_backward"),
        (side.train.sync_each_micro_batch, "train.sync_each_micro_batch"),
        (spec.model.config.get("output_router_logits"), "output_router_logits, whose loss needs all layers"),
    ):
        if asked:
            yield f"recipe=loop cannot combine parallelism.pp with {key}."


def pipeline_impossibilities(spec: RunSpec) -> Iterator[str]:
    if spec.side.parallelism.pp > 1 and spec.side.recipe.name == "loop":
        yield from _model(spec)
        yield from _micro_batches(spec)
        yield from _combinations(spec)
