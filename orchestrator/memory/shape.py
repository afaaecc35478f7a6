"""The one description of a model that both accountings use."""

import functools
from dataclasses import dataclass
from typing import Literal

Kind = Literal["attention", "mlp", "router", "experts", "shared_experts"]


@dataclass(frozen=True)
class Linear:
    inputs: int
    outputs: int
    split: Literal["columns", "rows"] | None = None  # how tp cuts it
    bias: bool = False

    def size(self, tp: int = 1) -> int:
        """Parameters on one rank. The bias of a layer that is cut by rows is whole on each."""
        weight, bias = self.inputs * self.outputs, self.outputs * self.bias
        if self.split is None:
            return weight + bias
        return weight // tp + (bias // tp if self.split == "columns" else bias)


@dataclass(frozen=True)
class Part:
    """A module, with the norm before it."""

    kind: Kind
    linears: tuple[Linear, ...] = ()
    norms: int = 0  # parameters
    copies: int = 1

    def size(self, tp: int = 1) -> int:
        return self.copies * sum(linear.size(tp) for linear in self.linears) + self.norms


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention."""

    query_rank: int | None
    key_value_rank: int
    rotary: int


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    width: int
    shared_width: int
    layers: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class Shape:
    family: str
    vocabulary: int
    hidden: int
    layers: int
    heads: int
    key_value_heads: int
    key_size: int
    value_size: int
    mlp_width: int
    tied: bool
    input_bias: bool = False  # of attention's projections
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    latent: Latent | None = None
    experts: Experts | None = None

    def _mlp(self, width: int, bias: bool = False) -> tuple[Linear, ...]:
        wider = Linear(self.hidden, width, "columns", bias)
        return wider, wider, Linear(width, self.hidden, "rows", bias)

    @functools.cached_property
    def attention(self) -> Part:
        """The last of its layers is the output's."""
        hidden, bias, queries = self.hidden, self.input_bias, self.heads * self.key_size
        output = Linear(self.heads * self.value_size, hidden, "rows", self.output_bias)
        if (latent := self.latent) is None:
            keys = Linear(hidden, self.key_value_heads * self.key_size, "columns", bias)
            linears: tuple[Linear, ...] = Linear(hidden, queries, "columns", bias), keys, keys, output
            return Part("attention", linears, hidden + 2 * self.key_size * self.head_norms)
        linears = (
            *([Linear(hidden, latent.query_rank, None, bias)] if latent.query_rank else []),
            Linear(latent.query_rank or hidden, queries, "columns"),
            Linear(hidden, latent.key_value_rank + latent.rotary, None, bias),
            Linear(latent.key_value_rank, self.heads * (self.key_size - latent.rotary + self.value_size), "columns"),
            output,
        )
        return Part("attention", linears, hidden + (latent.query_rank or 0) + latent.key_value_rank)

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def layer(self, sparse: bool) -> tuple[Part, ...]:
        if not (sparse and (experts := self.experts)):
            return self.attention, Part("mlp", self._mlp(self.mlp_width, self.mlp_bias), self.hidden)
        return (
            self.attention,
            Part("router", (Linear(self.hidden, experts.count),), self.hidden),
            Part("experts", self._mlp(experts.width), copies=experts.count),
            *([Part("shared_experts", self._mlp(experts.shared_width))] if experts.shared_width else []),
        )

    @functools.cached_property
    def parameters(self) -> int:
        layers = sum(part.size() for layer in range(self.layers) for part in self.layer(self.is_sparse(layer)))
        return layers + self.hidden + self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def active_parameters(self) -> int:
        """Those that one token uses."""
        if (experts := self.experts) is None:
            return self.parameters
        return (
            self.parameters - len(experts.layers) * (experts.count - experts.chosen) * 3 * self.hidden * experts.width
        )
