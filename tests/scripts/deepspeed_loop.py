"""A small language model, trained by plain torch or by an engine from `deepspeed.initialize`."""

import argparse
import json
import os
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, help="without it, DeepSpeed is not used")
parser.add_argument("--config", type=Path, help="more of DeepSpeed's config")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--lr", type=float, default=1e-2)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--out", help="where the engine saves after step 2")
parser.add_argument("--resume", action="store_true", help="start from there")
parser.add_argument("--rebuild", action="store_true", help="go on from there with a new engine")
parser.add_argument("--fault", default="")
options = parser.parse_args()
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CLIP, ROWS = 0.5, 12


class Model(nn.Module):
    """No size divides by the number of ranks. One weight is tied, one is frozen, and one has a single element."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(37, 17), nn.Linear(17, 37, bias=False)
        self.body = nn.Sequential(nn.Linear(17, 41), nn.GELU(), nn.Linear(41, 17), nn.LayerNorm(17))
        self.gain = nn.Parameter(torch.full((1,), 0.3))
        self.head.weight = self.embedding.weight
        self.body[0].bias.requires_grad = False

    def forward(self, tokens):
        return self.head(self.gain * self.body(self.embedding(tokens)))


def parameter_groups(model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return [
        {"params": [weight for weight in trained if weight.ndim > 1], "lr": options.lr, "weight_decay": 0.1},
        {"params": [weight for weight in trained if weight.ndim == 1], "lr": 2 * options.lr, "weight_decay": 0.0},
    ]


def build_engine(model):
    import deepspeed

    more = json.loads(options.config.read_text()) if options.config else {}
    zero = {"stage": options.stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {
        "train_batch_size": ROWS,
        "gradient_accumulation_steps": options.accumulate,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": options.bf16},
        **more,
        "zero_optimization": zero | more.get("zero_optimization", {}),
    }
    if options.fault == "default_clipping":
        del config["gradient_clipping"]
    groups = parameter_groups(model)
    given = {"model_parameters": groups} if "optimizer" in config else {"optimizer": torch.optim.AdamW(groups)}
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch has slow kernels for any processor
    engine = deepspeed.initialize(model=model, config=config, **given)[0]
    engine.eval()  # as from_pretrained leaves a model
    return engine


def resumed(engine):
    engine.load_checkpoint(options.out)
    if options.fault == "master_weights_lost":
        engine.optimizer.refresh_fp32_params()
    return engine


def micro_batches(step):
    data = torch.Generator().manual_seed(1000 * options.seed + step)
    return torch.randint(37, (ROWS, 9), generator=data)[rank::ranks].chunk(options.accumulate)


def loss_of(logits, rows):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())


def train_plainly(model):
    optimizer = torch.optim.AdamW(parameter_groups(model))
    for step in range(1, options.steps + 1):
        for rows in micro_batches(step):
            with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
                logits = model(rows[:, :-1])
            (loss_of(logits, rows) / options.accumulate).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()


def train_with_deepspeed(model):
    engine = resumed(build_engine(model)) if options.resume else build_engine(model)
    for step in range(engine.global_steps + 1, options.steps + 1):
        for rows in micro_batches(step):
            loss = loss_of(engine(rows[:, :-1]), rows)
            print("loss", loss.item().hex())
            engine.backward(loss)
            engine.step()
        if options.out and step == 2:
            engine.save_checkpoint(options.out)
            engine = resumed(build_engine(Model())) if options.rebuild else engine


torch.manual_seed(options.seed)
(train_plainly if options.stage is None else train_with_deepspeed)(Model())
