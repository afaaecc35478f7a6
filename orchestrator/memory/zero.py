"""The accounting of DeepSpeed's ZeRO, with the config that twinrun writes for it."""

from orchestrator.memory.estimate import KINDS, Estimate, Module, Stage
from orchestrator.memory.launched import Block, Setup, model_blocks
from orchestrator.memory.shape import Shape
from orchestrator.plan.zero import BUCKET

_FP32, _FP64 = 4, 8
_SUB_GROUP = 10**9  # elements of a rank's partition that stage 3 steps at a time
_MOST_GATHERED = 10**9  # elements: stage3_max_live_parameters


class _Step:
    """The last micro-batch of a step, and then the optimizer. Gradients have the type of the weights."""

    def __init__(self, shape: Shape, setup: Setup, stage: int, blocks: list[Block]) -> None:
        self._setup, self._stage, self._blocks = setup, stage, blocks
        self._width = width = setup.compute.weight_bytes
        self._stream = width * setup.compute.tokens * shape.hidden
        self._logits = setup.compute.tokens * shape.vocabulary
        self._whole, self._own = sum(block.parameters for block in blocks), sum(block.held for block in blocks)
        self._largest = max(operation.parameters for block in blocks for operation in block.operations)
        self._bucket = width * BUCKET
        self._reduced_at_once = width * min(self._whole, max(BUCKET, self._largest))
        self._now = dict.fromkeys(KINDS, 0)
        self.peak, self.when = dict(self._now), ""
        self._now["weights"] = width * (self._own if stage == 3 else self._whole)
        self._now["optimizer"] = self.optimizer_bytes * self._own
        if stage == 3:
            self._now |= {"gradients": width * self._own, "communication": self._bucket}
        elif setup.accumulates:
            self._now["gradients"] = width * (self._whole if stage == 1 else self._own)

    @property
    def optimizer_bytes(self) -> int:
        """For each of a rank's own elements. In fp32, stage 3 needs no master weights beside the weights."""
        has_masters = self._stage < 3 or self._width < _FP32
        return _FP32 * (self._setup.moments + has_masters)

    def _note(self, when: str, **more: int) -> None:
        live = {kind: size + more.get(kind, 0) for kind, size in self._now.items()}
        if sum(live.values()) > sum(self.peak.values()):
            self.peak, self.when = live, when

    def _kept(self, block: Block) -> int:
        if self._setup.checkpointing and "attention" in block.parts:
            return self._stream
        return sum(operation.kept for operation in block.operations)

    def _gathered(self, in_use: int, still_to_come: int) -> int:
        """Stage 3 holds whole the weights that are in use, and prefetches the next ones up to its limit."""
        if self._stage < 3 or self._setup.shards == 1:
            return 0
        return self._width * max(in_use, min(_MOST_GATHERED, in_use + still_to_come))

    def forward(self) -> None:
        self._now["activations"] = sum(map(self._kept, self._blocks))
        narrow = self._width * (self._width < _FP32)
        gathered = self._gathered(0, self._whole)  # already, for the backward pass
        self._note("at the loss", logits=(narrow + 2 * _FP32) * self._logits, communication=gathered)
        self._note("at the start of the backward pass", logits=3 * _FP32 * self._logits, communication=gathered)

    def backward(self) -> None:
        if self._stage < 3:
            self._now["communication"] += self._bucket
        left, in_bucket, has_reduced = self._whole, 0, False
        for block in reversed(self._blocks):
            when = f"in the backward pass of {block.name}"
            self._now["activations"] += sum(operation.kept for operation in block.operations) - self._kept(block)
            for operation in reversed(block.operations):
                left -= operation.parameters
                new, gathered = self._width * operation.parameters, self._gathered(operation.parameters, left)
                self._note(when, activations=self._stream + operation.work, gradients=new, communication=gathered)
                self._now["activations"] -= operation.kept
                if self._stage == 1:
                    self._now["gradients"] += 0 if self._setup.accumulates else new
                elif in_bucket and in_bucket + new > self._bucket:
                    self._reduce(in_bucket, first=not has_reduced, waiting=new, gathered=gathered)
                    in_bucket, has_reduced = 0, True
                in_bucket += new
        self._reduce(self._reduced_at_once if self._stage == 1 else in_bucket, first=not has_reduced)

    def _reduce(self, size: int, *, first: bool, waiting: int = 0, gathered: int = 0) -> None:
        """A bucket's gradients are copied once more to be sent. Stages 1 and 2 then make room for a rank's own."""
        when = "while DeepSpeed reduces gradients"
        received = size // self._setup.shards if self._stage == 3 else 0
        self._note(when, gradients=waiting, communication=size + received + gathered)
        if first and self._stage < 3:
            self._now["gradients"] += self._width * self._own
            self._note(when, gradients=waiting)

    def optimizer(self) -> None:
        """The gradients' norm is summed in fp64, and they are then copied into one flat tensor, and that to fp32."""
        self._now["gradients"] = self._width * self._own
        self._now["communication"] = self._bucket if self._stage == 3 else 0
        in_norm = self._largest // self._setup.shards if self._stage == 3 else min(self._largest, self._own)
        self._note("while DeepSpeed takes the gradients' norm", gradients=_FP64 * in_norm)
        at_once = min(self._own, _SUB_GROUP) if self._stage == 3 else self._own
        self._note("in the optimizer's step", gradients=(self._width + _FP32 * (self._width < _FP32)) * at_once)


def _modules(blocks: list[Block], setup: Setup, stage: int, optimizer_bytes: int) -> tuple[Module, ...]:
    parts = [(kind, found) for block in blocks for kind, found in block.parts.items()]
    modules = []
    for kind, found in dict(parts).items():
        whole, kept = sum(operation.parameters for operation in found), sum(operation.kept for operation in found)
        own, width = -(-whole // setup.shards), setup.compute.weight_bytes
        weights, gradients = width * (own if stage == 3 else whole), width * (whole if stage == 1 else own)
        count = sum(other == kind for other, _ in parts)
        modules.append(Module(kind, count, whole, weights, gradients, optimizer_bytes * own, kept))
    return tuple(modules)


def estimate_zero(shape: Shape, setup: Setup, stage: int) -> Estimate:
    blocks = model_blocks(shape, setup, tied=shape.tied)
    step = _Step(shape, setup, stage, blocks)
    step.forward()
    step.backward()
    step.optimizer()
    return Estimate((Stage(step.peak, step.when, _modules(blocks, setup, stage, step.optimizer_bytes)),))
