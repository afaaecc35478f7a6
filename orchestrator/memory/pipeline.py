"""The accounting of the loop recipe's pipeline: it walks through each rank's passes, in the schedule's order."""

from dataclasses import dataclass

from orchestrator.memory.estimate import KINDS, Estimate, Stage
from orchestrator.memory.launched import Block, Setup, model_blocks, module_table, optimizer_work
from orchestrator.memory.shape import Shape

_FP32 = 4


@dataclass(frozen=True)
class Pipeline:
    ranks: int
    stages: int
    schedule: str
    micro_batches: int

    def _warm_up(self, rank: int, per_round: int) -> int:
        """The forward passes that a rank runs before it begins to alternate."""
        if self.schedule == "gpipe":
            return self.micro_batches
        after = self.ranks - 1 - rank
        return per_round + 2 * after if self.stages > self.ranks else after

    def passes(self, rank: int) -> list[tuple[bool, int]]:
        """For each pass, whether it goes forward, and its stage."""
        own = range(rank, self.stages, self.ranks)
        per_round = self.micro_batches // max(1, self.micro_batches // self.ranks)
        turns = [number // per_round % len(own) for number in range(self.micro_batches * len(own))]
        forward, backward = [(True, own[turn]) for turn in turns], [(False, own[-1 - turn]) for turn in turns]
        warm_up = min(self._warm_up(rank, per_round), len(turns))
        steady = [one for both in zip(forward[warm_up:], backward, strict=False) for one in both]
        return forward[:warm_up] + steady + backward[len(turns) - warm_up :]


def _stage_blocks(shape: Shape, setup: Setup, stages: int) -> list[list[Block]]:
    """As the recipe deals the layers out. Both ends hold a tied weight."""
    embedding, *layers, head = model_blocks(shape, setup, tied=False)
    each, more = divmod(len(layers), stages)
    starts = [stage * each + min(stage, more) for stage in range(stages + 1)]
    found = [layers[starts[stage] : starts[stage + 1]] for stage in range(stages)]
    found[0].insert(0, embedding)
    found[-1].append(head)
    return found


class _Rank:
    def __init__(self, shape: Shape, setup: Setup, pipeline: Pipeline, stages: dict[int, list[Block]]) -> None:
        self._setup, self._how, self._stages, self._last = setup, setup.compute, stages, pipeline.stages - 1
        self._stream = self._how.weight_bytes * self._how.tokens * shape.hidden
        self._logits = self._how.tokens * shape.vocabulary
        self._stored = 0 if setup.offloads else setup.stored_bytes
        self._gathered: set[str] = set()  # by name, the blocks whose whole weights FSDP holds
        self._reached: set[str] = set()  # those that have gradients
        self._left = dict.fromkeys(stages, pipeline.micro_batches)  # backward passes
        self._in_flight = 0
        self.blocks = [block for blocks in stages.values() for block in blocks]
        held = self._stored * sum(block.held for block in self.blocks)
        self._now = dict.fromkeys(KINDS, 0) | {"weights": held, "optimizer": setup.moments * held}
        # A stage has a buffer for each micro-batch and neighbour, and DDP has its buckets.
        buffers = pipeline.micro_batches * sum((stage > 0) + (stage < self._last) for stage in stages)
        self._now["communication"] = buffers * self._stream + held * setup.ddp
        self.peak, self.when, self.in_flight = dict(self._now), "", 1.0

    def _note(self, when: str, **more: int) -> None:
        if sum(self._now.values()) + sum(more.values()) > sum(self.peak.values()):
            self.peak = {kind: size + more.get(kind, 0) for kind, size in self._now.items()}
            self.when, self.in_flight = when, max(1.0, self._in_flight / len(self._stages))

    def _whole(self, block: Block) -> int:
        return self._how.weight_bytes * block.parameters

    def _gather(self, block: Block) -> None:
        if self._setup.fsdp and block.name not in self._gathered:
            self._gathered.add(block.name)
            self._now["communication"] += self._whole(block)
            self._note(f"while FSDP gathers {block.name}", communication=self._whole(block) * (self._setup.shards > 1))

    def _release(self, block: Block) -> None:
        if block.name in self._gathered:
            self._gathered.remove(block.name)
            self._now["communication"] -= self._whole(block)

    def _kept(self, block: Block) -> int:
        checkpointed = self._setup.checkpointing and "attention" in block.parts
        return self._stream if checkpointed else sum(operation.kept for operation in block.operations)

    def _keep_output(self, stage: int, sign: int) -> None:
        """A stage keeps what it sent on, or the logits and their log-softmax. In fp32, its input is the buffer."""
        if stage == self._last:
            self._now["logits"] += sign * (self._how.matmul_bytes + _FP32) * self._logits
        counted_twice = stage > 0 and (self._how.weight_bytes == _FP32 or self._setup.checkpointing)
        self._now["activations"] += sign * self._stream * ((stage < self._last) - counted_twice)

    def forward(self, stage: int) -> None:
        self._in_flight += 1
        for block in self._stages[stage]:
            self._gather(block)
            self._now["activations"] += self._kept(block)
            if self._setup.reshards and self._setup.fsdp == "root":
                self._release(block)
        self._keep_output(stage, 1)
        if stage == self._last:
            self._note("at the loss", logits=_FP32 * self._logits * (self._how.matmul_bytes < _FP32))

    def _backward_through(self, block: Block) -> None:
        """Under FSDP a block keeps its whole weights, and whole gradients until the stage's last micro-batch."""
        self._gather(block)
        self._now["activations"] += sum(operation.kept for operation in block.operations) - self._kept(block)
        size = self._setup.reduce_bytes if self._setup.fsdp else self._setup.stored_bytes
        for operation in reversed(block.operations):
            new = self._how.weight_bytes * operation.parameters
            self._note(
                f"in the backward pass of {block.name}", activations=self._stream + operation.work, gradients=new
            )
            self._now["gradients"] += 0 if block.name in self._reached else size * operation.parameters
            self._now["activations"] -= operation.kept
        self._reached.add(block.name)

    def _reduce(self, stage: int) -> None:
        for block in self._stages[stage]:
            whole = self._setup.reduce_bytes * block.parameters
            self._release(block)
            self._note(f"while FSDP reduces the gradients of {block.name}", communication=whole)
            self._now["gradients"] += self._stored * block.held - whole

    def backward(self, stage: int) -> None:
        if stage == self._last:
            self._note("at the start of a backward pass", logits=2 * _FP32 * self._logits)
            self._now["logits"] -= _FP32 * self._logits
        for block in reversed(self._stages[stage]):
            self._backward_through(block)
        self._now["logits"] += _FP32 * self._logits * (stage == self._last)
        self._keep_output(stage, -1)
        self._in_flight -= 1
        self._left[stage] -= 1
        if self._setup.fsdp and not self._left[stage]:
            self._reduce(stage)

    def optimizer(self) -> None:
        self._note("in the optimizer's step", optimizer=optimizer_work(self.blocks, self._setup))


def estimate_pipeline(shape: Shape, setup: Setup, pipeline: Pipeline) -> Estimate:
    """One entry for each of the pipeline's ranks."""
    blocks, found = _stage_blocks(shape, setup, pipeline.stages), []
    for number in range(pipeline.ranks):
        own = {stage: blocks[stage] for stage in range(number, pipeline.stages, pipeline.ranks)}
        rank = _Rank(shape, setup, pipeline, own)
        for is_forward, stage in pipeline.passes(number):
            (rank.forward if is_forward else rank.backward)(stage)
        rank.optimizer()
        found.append(Stage(rank.peak, rank.when, module_table(rank.blocks, setup), rank.in_flight))
    return Estimate(tuple(found))
