"""The accounting of what twinrun launches: it walks through a step's last micro-batch, and notes each high point."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.memory.estimate import KINDS, Estimate, Module, Stage
from orchestrator.memory.operations import Compute, Operation, linear, norm, operations
from orchestrator.memory.shape import Linear, Shape

_FP32 = 4


@dataclass(frozen=True, kw_only=True)
class Setup:
    compute: Compute
    stored_bytes: int = _FP32  # of a weight, its gradient, and each moment
    moments: int = 2
    fused_optimizer: bool = True
    steps_in_backward: bool = False
    checkpointing: bool = False
    accumulates: bool = False
    syncs_each: bool = False
    ddp: bool = False
    # FSDP wraps each layer, and either the embedding and the head apart or all the rest as one; or just the whole.
    fsdp: Literal["apart", "root", "whole"] | None = None
    shards: int = 1
    expert_shards: int = 1
    reshards: bool = True
    offloads: bool = False
    reduce_bytes: int = _FP32
    gathers_keys: bool = False


@dataclass(frozen=True)
class Block:
    name: str
    parts: dict[str, list[Operation]]
    parameters: int
    held: int  # of those, on this rank between steps

    @property
    def operations(self) -> list[Operation]:
        return [operation for found in self.parts.values() for operation in found]


def _held(kind: str, found: list[Operation], setup: Setup) -> int:
    return -(
        -sum(operation.parameters for operation in found)
        // (setup.expert_shards if kind == "experts" else setup.shards)
    )


def _block(name: str, parts: dict[str, list[Operation]], setup: Setup) -> Block:
    parameters = sum(operation.parameters for found in parts.values() for operation in found)
    return Block(name, parts, parameters, sum(_held(kind, found, setup) for kind, found in parts.items()))


def model_blocks(shape: Shape, setup: Setup, *, tied: bool) -> list[Block]:
    """A tied weight is counted with the head, whose gradient comes first."""
    how = setup.compute
    table = Linear(shape.hidden, shape.vocabulary, "columns" if how.splits_vocabulary else None)
    head = [norm(how.tokens * shape.hidden, shape.hidden, how.weight_bytes)]
    head.append(linear(table, how, input_bytes=how.weight_bytes, fp8=False))
    second_gradient = how.weight_bytes * table.size(how.tp)
    whole = how.weight_bytes * table.size() if table.size(how.tp) < table.size() else 0  # made, and then cut
    lookup = Operation(0, whole + 2 * second_gradient) if tied else Operation(0, whole, table.size(how.tp))
    layers: dict[bool, dict[str, list[Operation]]] = {
        sparse: {part.kind: operations(shape, part, how) for part in shape.layer(sparse)}
        for sparse in {shape.is_sparse(layer) for layer in range(shape.layers)}
    }
    return [
        _block("the embedding", {"embedding": [lookup]}, setup),
        *(_block(f"layer {layer}", layers[shape.is_sparse(layer)], setup) for layer in range(shape.layers)),
        _block("the head", {"head": head}, setup),
    ]


class _Step:
    def __init__(self, shape: Shape, setup: Setup, blocks: list[Block]) -> None:
        self._setup, self._how, self._blocks = setup, setup.compute, blocks
        self._stream = self._how.weight_bytes * self._how.tokens * shape.hidden
        self._logits = self._how.tokens * shape.vocabulary
        self._stored = 0 if setup.offloads else setup.stored_bytes
        self._now = dict.fromkeys(KINDS, 0)
        self.peak, self.when, self._highest = dict(self._now), "", 0
        held = sum(block.held for block in blocks)
        self._now |= {"weights": self._stored * held, "optimizer": setup.moments * self._stored * held}
        self._now["communication"] = self._stored * held * setup.ddp  # DDP's buckets
        # The blocks that FSDP gathers first and reduces last, with the model's root.
        ends = [blocks[0], blocks[-1]] if setup.fsdp == "root" or shape.tied else []
        self._outer = blocks if setup.fsdp == "whole" else ends if setup.fsdp else []
        self._unsynced = bool(setup.fsdp and setup.accumulates and not setup.syncs_each)
        if self._unsynced:
            self._now["gradients"] = setup.reduce_bytes * sum(block.parameters for block in blocks)
        elif setup.accumulates:
            self._now["gradients"] = self._stored * held
        self._reducing = 0  # FSDP keeps a unit's reduce-scatter buffer until the next unit needs one
        keys = self._how.tokens * shape.key_value_heads // self._how.tp * (shape.key_size + shape.value_size)
        in_ring = self._how.cp if setup.gathers_keys else 2
        self._ring = self._how.matmul_bytes * keys * in_ring if self._how.cp > 1 else 0

    def _note(self, when: str, **more: int) -> None:
        if (total := sum(self._now.values()) + sum(more.values())) > self._highest:
            self.peak = {kind: size + more.get(kind, 0) for kind, size in self._now.items()}
            self.when, self._highest = when, total

    def _is_outer(self, block: Block) -> bool:
        return any(block is other for other in self._outer)

    def _gathered(self, block: Block) -> int:
        """Bytes of a unit's whole weights."""
        return self._how.weight_bytes * block.parameters if self._setup.fsdp and not self._is_outer(block) else 0

    def _stays_gathered(self, block: Block) -> bool:
        return not self._setup.reshards or block is self._blocks[-1]

    def _kept(self, block: Block) -> int:
        checkpointed = self._setup.checkpointing and "attention" in block.parts
        return self._stream if checkpointed else sum(operation.kept for operation in block.operations)

    def forward(self) -> None:
        copies = 2 if self._setup.shards > 1 else 1  # an all-gather's output is copied into the parameters
        outer = self._how.weight_bytes * sum(block.parameters for block in self._outer)
        self._note("while FSDP gathers the model's root", communication=copies * outer)
        self._now["communication"] += outer
        earlier, cached = (copies - 1) * outer, 0
        for block in self._blocks:
            if gathered := self._gathered(block):
                self._note(
                    f"while FSDP gathers {block.name}", communication=copies * gathered + earlier, activations=cached
                )
                self._now["communication"] += gathered * self._stays_gathered(block)
                earlier = (copies - 1) * gathered
            self._now["activations"] += self._kept(block)
            if self._setup.checkpointing and "attention" in block.parts:
                cached += sum(operation.cast_weights for operation in block.operations)
        narrow = self._how.matmul_bytes * (self._how.matmul_bytes < _FP32)
        self._note("at the loss", logits=(narrow + 2 * _FP32) * self._logits, activations=cached, communication=earlier)
        if self._setup.reshards and self._setup.fsdp in ("root", "whole"):
            self._note(
                "while FSDP gathers the model's root again",
                logits=_FP32 * self._logits,
                communication=(copies - 1) * outer,
            )

    def _prefetched(self, number: int) -> int:
        inner = (block for block in reversed(self._blocks[:number]) if self._gathered(block))
        block = next(inner, None)
        return self._gathered(block) if block and self._setup.shards > 1 and not self._stays_gathered(block) else 0

    def _reduce(self, blocks: list[Block], prefetched: int) -> None:
        setup, count = self._setup, sum(block.parameters for block in blocks)
        held = sum(block.held for block in blocks)
        self._now["communication"] -= self._how.weight_bytes * count + self._reducing
        self._reducing = setup.reduce_bytes * count
        self._now["communication"] += self._reducing
        self._note(f"while FSDP reduces the gradients of {blocks[-1].name}", communication=prefetched)
        self._now["gradients"] -= (setup.reduce_bytes if self._unsynced else self._how.weight_bytes) * count
        received = setup.reduce_bytes * held if setup.reduce_bytes != setup.stored_bytes or setup.syncs_each else 0
        if self._how.ep > 1:  # the experts' gradients are divided into a new tensor
            received += setup.reduce_bytes * sum(
                _held("experts", block.parts.get("experts", []), setup) for block in blocks
            )
        if not setup.syncs_each and not setup.steps_in_backward:
            self._now["gradients"] += self._stored * held
        self._note(f"while FSDP reduces the gradients of {blocks[-1].name}", communication=prefetched + received)

    def _backward_through(self, block: Block, prefetched: int) -> None:
        setup, how, when = self._setup, self._how, f"in the backward pass of {block.name}"
        self._now["activations"] += sum(operation.kept for operation in block.operations) - self._kept(block)
        added_in_place = self._unsynced if setup.fsdp else setup.accumulates or setup.steps_in_backward
        for operation in reversed(block.operations):
            new = how.weight_bytes * operation.parameters
            buffers = prefetched + self._ring * ("attention" in block.parts)
            self._note(when, activations=self._stream + operation.work, gradients=new, communication=buffers)
            self._now["gradients"] += 0 if added_in_place else new
            self._now["activations"] -= operation.kept

    def backward(self) -> None:
        last = len(self._blocks) - 1
        # The log-softmax that was kept, the gradient of the loss, and the gradient of the logits.
        early = self._prefetched(last) if self._outer and self._setup.fsdp == "root" else 0
        self._note("at the start of the backward pass", logits=3 * _FP32 * self._logits, communication=early)
        for number in range(last, -1, -1):
            block, prefetched = self._blocks[number], self._prefetched(number)
            if (gathered := self._gathered(block)) and not self._stays_gathered(block):
                self._now["communication"] += gathered
                self._note(f"while FSDP gathers {block.name} again", communication=gathered * (self._setup.shards > 1))
            self._backward_through(block, prefetched)
            if gathered:
                self._reduce([block], prefetched)
        if self._outer:
            self._reduce(self._outer, 0)
        self._now["communication"] -= self._reducing

    def optimizer(self) -> None:
        self._note("in the optimizer's step", optimizer=optimizer_work(self._blocks, self._setup))


def optimizer_work(blocks: list[Block], setup: Setup) -> int:
    """Unfused, AdamW takes a square root and then divides it, one tensor at a time."""
    if setup.fused_optimizer or setup.offloads:
        return 0
    largest = max(
        _held(kind, [operation], setup)
        for block in blocks
        for kind, found in block.parts.items()
        for operation in found
    )
    return setup.moments * setup.stored_bytes * largest


def module_table(blocks: list[Block], setup: Setup) -> tuple[Module, ...]:
    alike: dict[str, list[list[Operation]]] = {}
    for block in blocks:
        for kind, found in block.parts.items():
            alike.setdefault(kind, []).append(found)
    modules = []
    for kind, (found, *others) in alike.items():
        stored = setup.stored_bytes * _held(kind, found, setup)
        parameters, kept = (sum(getattr(operation, field) for operation in found) for field in ("parameters", "kept"))
        modules.append(Module(kind, 1 + len(others), parameters, stored, stored, setup.moments * stored, kept))
    return tuple(modules)


def estimate_launched(shape: Shape, setup: Setup) -> Estimate:
    blocks = model_blocks(shape, setup, tied=shape.tied)
    step = _Step(shape, setup, blocks)
    step.forward()
    step.backward()
    step.optimizer()
    return Estimate((Stage(step.peak, step.when, module_table(blocks, setup)),))
