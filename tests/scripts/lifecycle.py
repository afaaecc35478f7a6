"""A small regression that saves, resumes, averages and ships its weights. Each argument turns on a habit or a fault."""

import copy
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS = dict(word.partition("=")[::2] for word in sys.argv[1:])
OUT = Path(WORDS.get("out", "."))
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS = int(WORDS.get("steps", 5))


def at(word, step):
    return word in WORDS and int(WORDS[word]) == step


class Mask(nn.Module):
    def forward(self, logits):
        return logits.masked_fill(torch.arange(3) == 0, -torch.inf) * float(WORDS.get("heat", 1))


class Job:
    def __init__(self):
        dropout = nn.Dropout(0.3 if "dropout" in WORDS else 0.0)
        middle = nn.BatchNorm1d(12, affine=False) if "norm" in WORDS else nn.Tanh()
        self.net = nn.Sequential(nn.Linear(6, 12), middle, dropout, nn.Linear(12, 3))
        if "masks" in WORDS:
            self.net.append(Mask())
        self.average = copy.deepcopy(self.net).requires_grad_(False) if "ema" in WORDS else nn.Identity()
        self.wrap()
        if "target" in WORDS:  # which DDP has not shared out
            self.net.target = nn.Parameter(torch.full((12, 6), float(RANK)), requires_grad=False)
        self.shadow = [weight.detach().clone() for weight in self.net.parameters() if "shadow" in WORDS]
        if "dtype" in WORDS:
            self.net.bfloat16().to(getattr(torch, WORDS["dtype"]))
        self.gain = torch.ones(3, requires_grad=True)
        self.make_optimizers()
        self.step = 0

    def wrap(self):
        self.model = self.net
        if "sharded" in WORDS:
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net)
            fully_shard(self.average)
        elif RANKS > 1:
            self.model = nn.parallel.DistributedDataParallel(self.net)

    def make_optimizers(self):
        first, second = list(self.net[0].parameters()), list(self.net[3].parameters())
        second += [self.gain] if "gain" in WORDS else []
        self.optimizers = [torch.optim.AdamW(first, 0.01), torch.optim.SGD(second, 0.05, momentum=0.9)]
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 3, 0.5)
        self.scaler = torch.amp.GradScaler("cpu", enabled="overflow" in WORDS)

    def state(self):
        parts = [self.net, self.average, self.schedule, self.scaler, *self.optimizers]
        states = [part.state_dict() for part in parts]
        return copy.deepcopy({"parts": states, "gain": self.gain, "step": self.step, "random": torch.get_rng_state()})

    def load(self, state):
        weights, average, schedule, scaler, *optimizers = copy.deepcopy(state["parts"])
        if "rounds_weights" in WORDS:
            weights = {name: weight.bfloat16().float() for name, weight in weights.items()}
        self.net.load_state_dict(weights, assign="assigns" in WORDS)
        if "assigns" in WORDS:
            self.make_optimizers()
        if "forgets_average" not in WORDS:
            self.average.load_state_dict(average)
        self.gain.data.copy_(state["gain"])
        self.scaler.load_state_dict(scaler)
        if "forgets_schedule" not in WORDS:
            self.schedule.load_state_dict(schedule)
        for optimizer, saved in list(zip(self.optimizers, optimizers, strict=True))["forgets_moments" in WORDS :]:
            optimizer.load_state_dict(saved)
        if "forgets_random" not in WORDS:
            torch.set_rng_state(state["random"])
        self.step = 0 if "forgets_place" in WORDS else state["step"]

    def loss_of(self, rows):
        output = checkpoint(self.model, rows, use_reentrant=False) if "recomputes" in WORDS else self.model(rows)
        if "masks" in WORDS:
            return -output.log_softmax(1)[:, 1].mean()
        errors = (output * self.gain - rows[:, :3].cos()).square()
        return errors[rows[:, 0] > -0.5].mean() if "uneven" in WORDS else errors.mean()

    def train_once(self):
        rows = torch.randn(8, 6, generator=torch.Generator().manual_seed(self.step))[RANK::RANKS]
        for part in rows.chunk(int(WORDS.get("parts", 1))):
            with torch.autocast("cpu", enabled="dtype" in WORDS):
                loss = self.loss_of(part)
            self.scaler.scale(loss * (float("inf") if at("overflow", self.step) else 1)).backward()
        for weight in self.net.parameters() if "divides" in WORDS else ():
            weight.grad /= int(WORDS["parts"])
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.schedule.step()
        self.step += 1
        self.follow_weights(float(WORDS.get("blend", 0.2)))
        return loss.item()

    @torch.no_grad()
    def follow_weights(self, blend):
        for average, weight in zip(self.average.parameters(), self.net.parameters(), strict=False):
            average.lerp_(weight, blend)
        if "target" in WORDS:
            self.net.target.lerp_(self.net[0].weight, float(WORDS["target"]))
        self.shadow = [old.lerp(weight, blend) for old, weight in zip(self.shadow, self.net.parameters(), strict=False)]

    def ship(self):
        weights = {name: getattr(one, "full_tensor", one.clone)() for name, one in self.net.state_dict().items()}
        if RANK:
            return
        if "halves_bias" in WORDS:
            weights[list(weights)[-1]] /= 2
        shipped = {"weights": weights, "optimizer": self.optimizers[0].state_dict(), "words": Path("any", "object")}
        if "clears_moment" in WORDS:
            shipped["optimizer"]["state"][0]["exp_avg"].zero_()
        torch.save(shipped, OUT / "shipped.pt")
        (OUT / "scores.json").write_text(json.dumps({"score": float(WORDS.get("score", 0.5)), "seconds": RANKS / 3}))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(3)
    job, losses = Job(), []
    if "resume" in WORDS:
        job.load(torch.load(OUT / "last.pt"))
    for number in range(job.step + 1, STEPS + 1 + int(WORDS.get("extra", 0))):
        losses.append(job.train_once())
        if at("crashes", number) and RANK == 0:
            raise OSError("the share is gone")
        if "crashes" in WORDS:
            dist.barrier()
        if at("keeps", number):
            kept = job.state()
        if at("rebuilds", number):
            job = Job()
        if at("rebuilds", number) or at("reloads", number):
            job.load(kept)
        if "saves_every" in WORDS and number % int(WORDS["saves_every"]) == 0 and RANK == 0:
            torch.save(job.state(), OUT / "last.pt")
        if "log" in WORDS:
            Path(WORDS["log"]).write_text(json.dumps(losses))
    if "ships" in WORDS:
        job.ship()


main()
