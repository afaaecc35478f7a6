"""What transformers' eager code keeps for backward, and needs while it runs, operation by operation."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.memory.shape import Linear, Part, Shape

_FP32 = 4


@dataclass(frozen=True, kw_only=True)
class Compute:
    """How one rank runs its forward and backward passes."""

    rows: int
    length: int  # of a row on this rank
    tp: int = 1
    cp: int = 1
    ep: int = 1
    ranks_sharing_tokens: int = 1  # which deal their tokens out before they send them to experts
    weight_bytes: int = _FP32  # of an element, as the forward pass finds it; so too of the residual stream
    matmul_bytes: int = _FP32
    fp8: bool = False
    attention: Literal["masked", "fused", "eager", "math"] = "masked"
    splits_vocabulary: bool = False

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    @property
    def autocast(self) -> bool:
        return self.matmul_bytes < self.weight_bytes


@dataclass(frozen=True)
class Operation:
    kept: int
    work: int  # in backward, beyond what is kept and the new gradient
    parameters: int = 0
    cast_weights: int = 0  # the part of `kept` that autocast holds on to until the forward pass ends


def norm(elements: int, width: int, input_bytes: int) -> Operation:
    """RMSNorm keeps its input in fp32, the normalised values, and one factor for each row."""
    return Operation((_FP32 + input_bytes) * elements + _FP32 * elements // width, 3 * _FP32 * elements, width)


def linear(layer: Linear, how: Compute, *, input_bytes: int, shares_input: bool = False, fp8: bool = True) -> Operation:
    """`shares_input` says that another operation keeps the same input already."""
    inputs = how.tokens * layer.inputs // (how.tp if layer.split == "rows" else 1)
    outputs = how.tokens * layer.outputs // (how.tp if layer.split == "columns" else 1)
    weights, narrow = layer.size(how.tp), how.matmul_bytes
    work = narrow * (inputs + outputs)
    if fp8 and how.fp8:  # it keeps what it was given, and scales each operand in fp32 before it casts it
        kept = 0 if shares_input else input_bytes * inputs
        return Operation(kept, work + (2 * _FP32 + 1) * max(inputs, outputs, weights), weights)
    cast_weights = narrow * weights * how.autocast
    kept = narrow * inputs if input_bytes != narrow or not shares_input else 0
    return Operation(kept + cast_weights, work, weights, cast_weights)


def _mlp(part: Part, how: Compute) -> list[Operation]:
    gate, up, down = part.linears
    inner = how.matmul_bytes * how.tokens * gate.outputs // how.tp
    return [
        linear(gate, how, input_bytes=how.weight_bytes),
        linear(up, how, input_bytes=how.weight_bytes, shares_input=True),
        Operation(3 * inner, 3 * inner),  # the gate, its activation, and the other factor
        linear(down, how, input_bytes=how.matmul_bytes),
    ]


def _attention_core(shape: Shape, how: Compute) -> Operation:
    heads, narrow = shape.heads // how.tp, how.matmul_bytes
    # With a mask, keys and values are first repeated for every head.
    key_heads = shape.key_value_heads // how.tp if how.attention == "fused" else heads
    operands = how.tokens * (heads * shape.key_size + key_heads * (shape.key_size + shape.value_size))
    output, scores = how.tokens * heads * shape.value_size, how.tokens * how.length
    if how.attention == "eager":
        kept = narrow * operands + (_FP32 + narrow * (narrow < _FP32)) * heads * scores
        return Operation(kept, 2 * _FP32 * heads * scores)
    if how.attention == "math":
        return Operation(_FP32 * (operands + heads * scores), 2 * _FP32 * heads * scores + _FP32 * operands)
    kept = narrow * (operands + output) + _FP32 * how.tokens * heads + narrow * scores * (how.attention == "masked")
    if how.cp > 1:  # the ring sums its gradients in fp32
        return Operation(kept, (narrow + _FP32) * operands + narrow * output)
    return Operation(kept, narrow * (operands + output))


def _attention(shape: Shape, how: Compute) -> list[Operation]:
    *projections, output = shape.attention.linears
    found, wide, narrow = [], how.weight_bytes, how.matmul_bytes
    from_stream = [projections[0], projections[-2]] if shape.latent else projections
    for number, layer in enumerate(projections):
        shared = number > 0 and any(layer is other for other in from_stream)
        if number and not shared:
            found.append(norm(how.tokens * layer.inputs, layer.inputs, narrow))
        found.append(linear(layer, how, input_bytes=wide, shares_input=shared))
    if shape.head_norms:
        found += [norm(how.tokens * layer.outputs // how.tp, shape.key_size, narrow) for layer in projections[:2]]
    # A fused kernel's own output is the next layer's input. The ring's must be copied into that order.
    kept_already = how.attention in ("masked", "fused") and how.cp == 1
    return [*found, _attention_core(shape, how), linear(output, how, input_bytes=narrow, shares_input=kept_already)]


def _experts(shape: Shape, part: Part, how: Compute) -> list[Operation]:
    """With routing taken to be even. Grouped products run in the weights' own type, whatever autocast says."""
    assert shape.experts
    rows = how.weight_bytes * how.tokens * shape.experts.chosen // how.ranks_sharing_tokens
    stream, inner, third = rows * shape.hidden, rows * shape.experts.width, part.size() // how.ep // 3
    # A weight's gradient comes out transposed, and is copied.
    return [
        Operation(stream, stream + 2 * inner + 2 * third * how.weight_bytes, 2 * third),
        Operation(3 * inner, 3 * inner),
        Operation(inner, stream + inner + third * how.weight_bytes, third),
        Operation(2 * stream, 2 * stream),  # the experts' outputs, sorted and unsorted
    ]


def operations(shape: Shape, part: Part, how: Compute) -> list[Operation]:
    stream = norm(how.tokens * shape.hidden, shape.hidden, how.weight_bytes)
    if part.kind == "attention":
        return [stream, *_attention(shape, how)]
    if part.kind == "mlp":
        return [stream, *_mlp(part, how)]
    if part.kind == "router":
        scores = Operation(_FP32 * how.tokens * part.linears[0].outputs, 0)
        return [stream, linear(part.linears[0], how, input_bytes=how.weight_bytes, fp8=False), scores]
    return _experts(shape, part, how) if part.kind == "experts" else _mlp(part, how)
