"""Megatron's accounting, from its published formulas: bf16 weights and activations, fp32 gradients and optimizer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from orchestrator.memory.estimate import Estimate, Module, Stage
from orchestrator.memory.shape import Part, Shape

_BF16, _FP32 = 2, 4
_OPTIMIZER = 3 * _FP32  # the master copy and two moments


@dataclass(frozen=True, kw_only=True)
class Megatron:
    seq_len: int
    micro_batch: int = 1
    micro_batches: int | None = None  # in a step; None is enough to fill the pipeline
    dp: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int = 1
    sequence_parallel: bool = True
    distributed_optimizer: bool = True
    fused_attention: bool = True
    recompute: Literal["none", "selective", "block", "uniform"] = "none"
    recompute_layers: int = 1
    recompute_modules: frozenset[str] = frozenset({"core_attn"})
    vocab_multiple: int = 128
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None

    @property
    def tokens(self) -> int:
        return self.micro_batch * self.seq_len // self.cp

    @property
    def own_tokens(self) -> int:
        """Outside the layers that tp splits."""
        return self.tokens // (self.tp if self.sequence_parallel else 1)


def stage_layers(shape: Shape, setup: Megatron) -> list[int] | None:
    """How many layers each stage has, if they can be shared out."""
    ends = {
        stage: count
        for stage, count in ((0, setup.first_stage_layers), (setup.pp - 1, setup.last_stage_layers))
        if count
    }
    left, stages = shape.layers - sum(ends.values()), setup.pp - len(ends)
    counts = [ends.get(stage, left // max(1, stages)) for stage in range(setup.pp)]
    return counts if sum(counts) == shape.layers and min(counts) > 0 else None


def impossibilities(shape: Shape, setup: Megatron) -> Iterator[str]:
    experts, counts, ranks = shape.experts, stage_layers(shape, setup), setup.dp * setup.cp * setup.tp
    for key, by, count, what in (
        ("parallelism.tp", setup.tp, shape.heads, "attention heads"),
        ("parallelism.tp", setup.tp, shape.key_value_heads, "key/value heads"),
        ("parallelism.tp", setup.tp, shape.mlp_width, "MLP columns"),
        ("parallelism.ep", setup.ep, experts.count if experts else 1, "experts" if experts else "MLP"),
        ("estimate.etp", setup.etp, experts.width if experts else 0, "columns of an expert"),
    ):
        if count % by:
            yield f"{key}={by} does not divide the model's {count} {what}."
    if experts and ranks % (setup.ep * setup.etp):
        yield f"ep x etp = {setup.ep * setup.etp} must divide dp x cp x tp = {ranks}. etp is tp by default."
    if experts and setup.tp > 1 and not setup.sequence_parallel:
        yield "Experts with parallelism.tp above 1 need estimate.sequence_parallel=true."
    if setup.seq_len % (pieces := (2 * setup.cp if setup.cp > 1 else 1) * (setup.tp if setup.sequence_parallel else 1)):
        yield f"train.seq_len={setup.seq_len} is not a multiple of {pieces}, which cp and sequence parallelism need."
    if setup.pp == 1 and (setup.vpp > 1 or setup.first_stage_layers or setup.last_stage_layers):
        yield "Virtual or uneven stages need estimate.pp above 1."
    elif counts is None:
        yield (
            f"estimate.pp={setup.pp} stages cannot share the model's {shape.layers} layers evenly. "
            "estimate.first_stage_layers and estimate.last_stage_layers take up the rest."
        )
    elif any(count % setup.vpp for count in counts):
        yield f"estimate.vpp={setup.vpp} must divide every stage's number of layers ({counts[0]}, ..., {counts[-1]})."
    elif setup.recompute in ("block", "uniform") and setup.recompute_layers > max(counts) // setup.vpp:
        yield f"estimate.recompute_layers is more than a stage's {max(counts) // setup.vpp} layers."
    if setup.vpp > 1 and (setup.micro_batches or 0) % setup.pp:
        yield f"With vpp, estimate.pp={setup.pp} must divide a step's {setup.micro_batches} micro-batches."


def _terms(shape: Shape, part: Part, setup: Megatron) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Bytes that a part keeps for backward, each with the modules whose selective recompute drops them."""
    stream, split = _BF16 * setup.own_tokens * shape.hidden, _BF16 * setup.tokens
    if part.norms:
        yield stream, ()
        yield stream, ("layernorm",)
    if part.kind == "attention":
        heads, key_heads = shape.heads // setup.tp, shape.key_value_heads // setup.tp
        operands = heads * shape.key_size + key_heads * (shape.key_size + shape.value_size)
        yield split * operands, ("mla_up_proj",) if shape.latent else ()
        yield split * heads * shape.value_size, ()
        yield split * (heads + key_heads) * shape.key_size * shape.head_norms, ()
        yield setup.tokens * heads * (_FP32 if setup.fused_attention else _BF16 * setup.seq_len), ("core_attn",)
        if latent := shape.latent:  # each latent before and after its norm
            yield (
                _BF16 * setup.own_tokens * (2 * (latent.query_rank or 0) + 2 * latent.key_value_rank + latent.rotary),
                (),
            )
    elif part.kind == "router":
        yield _FP32 * setup.own_tokens * part.linears[0].outputs, ("moe",)
    elif part.kind == "experts":
        assert shape.experts
        rows = _BF16 * setup.own_tokens * shape.experts.chosen
        yield rows * (setup.etp * shape.hidden + 2 * shape.experts.width + shape.hidden), ("moe",)
        yield rows * shape.experts.width, ("moe", "moe_act")
    else:
        yield 3 * split * part.linears[0].outputs // setup.tp, ("mlp",) if part.kind == "mlp" else ("moe", part.kind)


def _module(name: str, parameters: int, activations: int, setup: Megatron) -> Module:
    """Shared experts are dense layers, and have nothing to do with ep."""
    sharing = setup.dp * setup.cp
    if name == "experts":
        sharing = sharing * setup.tp // (setup.ep * setup.etp)
    optimizer = _OPTIMIZER * parameters // (sharing if setup.distributed_optimizer else 1)
    return Module(name, 1, parameters, _BF16 * parameters, _FP32 * parameters, optimizer, activations)


def _layer(shape: Shape, sparse: bool, setup: Megatron) -> list[Module]:
    dropped = setup.recompute_modules if setup.recompute == "selective" else frozenset()
    return [
        _module(
            part.kind,
            part.size(setup.etp) // setup.ep if part.kind == "experts" else part.size(setup.tp),
            sum(size for size, modules in _terms(shape, part, setup) if dropped.isdisjoint(modules)),
            setup,
        )
        for part in shape.layer(sparse)
    ]


def _selective_work(shape: Shape, setup: Megatron) -> int:
    """The most that one module needs while it is computed again."""
    sparse = {shape.is_sparse(layer) for layer in range(shape.layers)} if setup.recompute == "selective" else ()
    return max(
        (
            sum(size for part in shape.layer(kind) for size, modules in _terms(shape, part, setup) if module in modules)
            for kind in sparse
            for module in setup.recompute_modules
        ),
        default=0,
    )


def _chunk_activations(layers: list[int], stream: int, setup: Megatron) -> tuple[int, int]:
    """What a run of layers keeps, and how much more it needs while it recomputes."""
    count = setup.recompute_layers
    if setup.recompute == "uniform":
        groups = [sum(layers[start : start + count]) for start in range(0, len(layers), count)]
        return stream * len(groups), max(groups) - stream
    if setup.recompute == "block":  # the later layers, which kept everything, have been freed by then
        rest = sum(layers[count:])
        return stream * len(layers[:count]) + rest, max(0, max(layers[:count]) - stream - rest)
    return sum(layers), 0


def _in_flight(stage: int, setup: Megatron) -> float:
    p, v = setup.pp, setup.vpp
    filled = p - stage if v == 1 else (p * (v - 1) + 2 * (p - stage) - 1) / v
    return min(filled, setup.micro_batches or filled)


def _stage(shape: Shape, setup: Megatron, stage: int, chunks: list[list[list[Module]]]) -> Stage:
    multiple = setup.vocab_multiple * setup.tp
    vocabulary = -(-shape.vocabulary // multiple) * multiple // setup.tp
    stream, last = _BF16 * setup.own_tokens * shape.hidden, stage == setup.pp - 1
    modules = [module for chunk in chunks for layer in chunk for module in layer]
    if stage == 0:
        modules.insert(0, _module("embedding", vocabulary * shape.hidden, 0, setup))
    if last:  # a tied weight has a copy on the last stage
        table = 0 if shape.tied and setup.pp == 1 else vocabulary * shape.hidden
        modules.append(_module("head", table + shape.hidden, 2 * stream, setup))
    kept, more = zip(
        *(
            _chunk_activations([sum(part.activations for part in layer) for layer in chunk], stream, setup)
            for chunk in chunks
        ),
        strict=True,
    )
    in_flight, logits = _in_flight(stage, setup), (_BF16 + _FP32) * setup.tokens * vocabulary * last
    work = max(*more, _selective_work(shape, setup))
    recomputing = work > logits + 2 * stream * last
    at_peak = {kind: sum(getattr(module, kind) for module in modules) for kind in ("weights", "gradients", "optimizer")}
    keys = _BF16 * setup.tokens * shape.key_value_heads // setup.tp * (shape.key_size + shape.value_size)
    gathered = _BF16 * setup.tokens * shape.hidden * (setup.own_tokens < setup.tokens)
    at_peak |= {
        "activations": round(in_flight * sum(kept)) + (work if recomputing else 2 * stream * last),
        "logits": 0 if recomputing else logits,
        "communication": 2 * stream * (setup.pp > 1) + gathered + 2 * keys * (setup.cp > 1),
    }
    when = "while backward recomputes" if recomputing else "at the loss" if last else "before the first backward pass"
    alike = tuple(replace(module, count=count) for module, count in Counter(modules).items())
    return Stage(at_peak, when, alike, in_flight)


def estimate_megatron(shape: Shape, setup: Megatron) -> Estimate:
    """Virtual stages are dealt out in turn: each device gets one run of layers from each pass over the pipeline."""
    counts, layers = stage_layers(shape, setup), iter(range(shape.layers))
    assert counts
    kinds = {sparse: _layer(shape, sparse, setup) for sparse in (False, True)}
    passes = [
        [[kinds[shape.is_sparse(next(layers))] for _ in range(count // setup.vpp)] for count in counts]
        for _ in range(setup.vpp)
    ]
    return Estimate(tuple(_stage(shape, setup, stage, [one[stage] for one in passes]) for stage in range(setup.pp)))
