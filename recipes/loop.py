"""Causal language modelling as a plain loop, which composes pp x dp_replicate x dp_shard x tp x cp."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import features
import loop_checkpoint
import torch
import torch.distributed as dist
from accelerate import PartialState
from job import Job, begin
from lm_data import IGNORED, Row, batch_indices, build_rows
from lm_model import DTYPES, empty_model, fill_shards, load_model, mapped_weights
from loop_audit import Audit
from loop_sharding import distribute
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import context_parallel, implicit_replication
from transformers import get_linear_schedule_with_warmup

if TYPE_CHECKING:
    from loop_pipeline import Pipeline


class Loop:
    def __init__(self, job: Job) -> None:
        self.settings, side = job.settings, job.settings["side"]
        self.train, self.layout = side["train"], side["parallelism"]
        self.state = PartialState(cpu=self.settings["device"] == "cpu")
        self.device = torch.device("cpu") if self.settings["device"] == "cpu" else self.state.device
        self.mesh = self._build_mesh()
        self.rows, self.position = build_rows(self.settings, job.folder), 0
        self._rows_at = functools.lru_cache(maxsize=1)(self._read_rows)
        self._syncing = True
        self.pipeline: Pipeline | None = None
        self.model = self._build_model()
        self.optimizers = self._build_optimizers()
        self.schedulers = [
            get_linear_schedule_with_warmup(one, self.train["warmup"], self.train["steps"]) for one in self.optimizers
        ]
        features.set_timeouts(self.settings)
        if self.layout["cp"] > 1:
            from torch.distributed.tensor.experimental._attention import set_rotate_method

            set_rotate_method(self.layout["cp_comm"])
        torch.manual_seed(self.train["seed"])

    def _build_mesh(self) -> Any:
        """None for plain replicas, which therefore run on an accelerate that has no meshes."""
        if self.state.num_processes == self.layout["dp_replicate"]:
            return None
        if self.layout["pp"] > 1:
            from loop_pipeline import pipeline_mesh

            return pipeline_mesh(self.layout, self.device)
        if self.layout["dp_replicate"] > 1 and self.layout["dp_shard"] == 1:  # with tp, which accelerate 1.15 refuses
            sizes = self.layout["dp_replicate"], self.layout["tp"]
            return init_device_mesh(self.device.type, sizes, mesh_dim_names=("dp_replicate", "tp"))
        from accelerate import ParallelismConfig

        return ParallelismConfig().build_device_mesh(self.device.type)

    def _build_model(self) -> Any:
        sharded = self.layout["dp_shard"] * self.layout["cp"] * self.layout["tp"] * self.layout["pp"] > 1
        fill_later = self.settings["model"]["folder"] and sharded and self.settings["side"]["fsdp"]["version"] != 1
        model = empty_model(self.settings) if fill_later else load_model(self.settings)
        weights = mapped_weights(self.settings, model) if fill_later else None
        self.layer_classes = features.layer_classes(model)
        if self.layout["fp8"]:
            features.convert_to_fp8(model, self.settings)
        if self.layout["pp"] > 1:
            return self._build_pipeline(model, weights)
        model = distribute(model, self.mesh, self.settings, self.device, lambda: self._syncing)
        if weights:
            fill_shards(model, weights)
        return model

    def _build_pipeline(self, whole: Any, weights: dict[str, torch.Tensor] | None) -> torch.nn.ModuleList:
        from loop_pipeline import Pipeline

        self.pipeline = Pipeline(whole, self.mesh, self.settings, self.device)
        if weights:
            for stage in self.pipeline.stages:
                fill_shards(stage.model, weights)
        return self.pipeline.models

    def _build_optimizers(self) -> list[torch.optim.Optimizer]:
        kind = torch.optim.SGD if self.train["optimizer"] == "sgd" else torch.optim.AdamW
        build = functools.partial(kind, lr=self.train["lr"], weight_decay=0.0, foreach=False)
        if self.pipeline:
            return [build(stage.parameters()) for stage in self.model]
        if not self.train["optimizer_in_backward"]:
            return [build(self.model.parameters())]
        optimizers = {parameter: build([parameter]) for parameter in self.model.parameters()}
        for parameter, optimizer in optimizers.items():
            parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: self._apply(optimizer))
        return list(optimizers.values())

    def _apply(self, optimizer: torch.optim.Optimizer) -> None:
        with implicit_replication():  # a partial tp plan leaves plain tensors among the sharded ones
            optimizer.step()
        optimizer.zero_grad()

    def _read_rows(self, position: int) -> list[Row]:
        return [self.rows[index] for index in batch_indices(self.settings, len(self.rows), position)]

    def _global_batch(self) -> list[Row]:
        return self._rows_at(self.position)

    def micro_batches(self) -> list[Row]:
        """This rank's, dealt out as the Trainer deals them."""
        rows, size = self._global_batch(), self.settings["micro_batch"]
        replicas = self.layout["dp_replicate"] * self.layout["dp_shard"]
        own = self.state.process_index // (self.layout["cp"] * self.layout["tp"]) % replicas
        chunks = [rows[start : start + size] for start in range(own * size, len(rows), replicas * size)]
        return [
            {name: torch.stack([row[name] for row in chunk]).to(self.device) for name in chunk[0]} for chunk in chunks
        ]

    def forward(self, batch: Row, tokens: int) -> torch.Tensor:
        """Ranks average their gradients, so each multiplies its share of the loss by their number."""
        dtype = DTYPES[self.train["precision"]]
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            loss = self.model(**batch, num_items_in_batch=tokens).loss
        return loss * (self.state.num_processes // self.layout["tp"])

    @contextlib.contextmanager
    def _split_sequence(self, batch: Row) -> Iterator[None]:
        if self.layout["cp"] == 1:
            yield
            return
        # Labels are shifted and positions counted before the split, after which neighbours are apart.
        batch["shift_labels"] = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        batch.setdefault("position_ids", torch.ones_like(batch["input_ids"]).cumsum(1) - 1)
        buffers = list(batch.values())
        with context_parallel(
            self.mesh["cp"], buffers=buffers, buffer_seq_dims=[1] * len(buffers), no_restore_buffers=set(buffers)
        ):
            yield

    def _reducing(self, wanted: bool) -> contextlib.AbstractContextManager[Any]:
        if isinstance(self.model, FSDPModule):
            self.model.set_requires_gradient_sync(wanted)
        return contextlib.nullcontext() if wanted or not hasattr(self.model, "no_sync") else self.model.no_sync()

    def _counted_gradients(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        counted = (one for one in parameters if not (self.pipeline and self.pipeline.is_copy(one)))
        return [one.grad for one in counted if one.grad is not None]

    def _clip(self) -> float:
        """Returns the norm before clipping."""
        if isinstance(self.model, FullyShardedDataParallel):
            return float(self.model.clip_grad_norm_(self.train["clip_norm"] or torch.inf))
        by_mesh: dict[Any, list[torch.Tensor]] = {}
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        norms = [torch.nn.utils.get_total_norm(self._counted_gradients(group)) for group in by_mesh.values()]
        total = torch.stack([norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]).norm()
        if self.pipeline:
            total = self.pipeline.total_norm(total)
        for group in by_mesh.values():
            if self.train["clip_norm"]:
                torch.nn.utils.clip_grads_with_norm_(group, self.train["clip_norm"], total)
            elif self.train["clip_value"]:
                torch.nn.utils.clip_grad_value_(group, self.train["clip_value"], foreach=False)
        return float(total)

    def _accumulate(self, batches: list[Row], tokens: int) -> torch.Tensor:
        """Leaves the step's gradients, and returns the sum of this rank's losses."""
        if self.pipeline:
            return self.pipeline.run(batches, tokens)
        total = torch.zeros((), device=self.device)
        for batch in batches:
            self._syncing = batch is batches[-1]
            with self._reducing(self._syncing or self.train["sync_each_micro_batch"]), self._split_sequence(batch):
                loss = self.forward(batch, tokens)
                loss.backward()
            total += loss.detach()
        return total

    def step(self, number: int) -> dict[str, float]:
        features.compile_layers(self.model, self.layer_classes, self.settings, number)
        tokens = sum(int((row["labels"][1:] != IGNORED).sum()) for row in self._global_batch())
        total, logged = self._accumulate(self.micro_batches(), tokens), {}
        if not self.train["optimizer_in_backward"]:
            logged["grad_norm"] = self._clip()
            for optimizer in self.optimizers:
                self._apply(optimizer)
        for scheduler in self.schedulers:
            scheduler.step()
        self.position += self.train["global_batch"]
        if dist.is_initialized():
            dist.all_reduce(total)
        return {"loss": float(total / (self.state.num_processes // self.layout["pp"])), **logged}


def main() -> None:
    job = begin()
    loop = Loop(job)
    audit = Audit(loop) if job.settings["side"]["checkpoint"]["audit"] else None
    if audit:
        audit.before_training()
    if job.resume_from:
        loop_checkpoint.load(job.resume_from, loop)
    steps = [loop.step(number) for number in range(job.settings["first_step"], job.settings["last_step"] + 1)]
    if job.saves:
        loop_checkpoint.save(job.save_to, loop)
    if audit:
        audit.after_training()
        audit.write(job.output_dir)
    job.finish(steps)


if __name__ == "__main__":
    main()
