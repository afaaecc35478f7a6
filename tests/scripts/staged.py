"""A small language model, whole on one rank and as a pipeline on more. The arguments say how it is cut."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

WORDS = set(sys.argv[1:])
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
VOCABULARY, WIDTH, LAYERS, MICRO_BATCHES = 40, 16, 5, 4
SCHEDULES = {"gpipe": pipelining.ScheduleGPipe, "interleaved": pipelining.ScheduleInterleaved1F1B}
SCHEDULES["zero_bubble"] = pipelining.ScheduleInterleavedZeroBubble
STAGES = RANKS * (2 if WORDS & {"interleaved", "zero_bubble"} else 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, hidden):
        return hidden + self.mlp(self.norm(hidden))


class Model(nn.Module):
    def __init__(self, layers=LAYERS):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.running, self.first, self.last = range(layers), True, True
        if "tied" in WORDS:
            self.head.weight = self.embed.weight

    def forward(self, hidden):
        hidden = self.embed(hidden) if self.first else hidden
        for number in self.running:
            hidden = self.layers[number](hidden)
        return self.head(hidden) if self.last else hidden


def cut(whole, index):
    own = range(LAYERS * index // STAGES, LAYERS * (index + 1) // STAGES)
    first, last = index == 0, index == STAGES - 1
    if WORDS & {"borrowed", "sequential"}:
        parts = [whole.embed] * first + [whole.layers[number] for number in own] + [whole.head] * last
        return nn.Sequential(*(parts if "borrowed" in WORDS else copy.deepcopy(parts)))
    part = Model(len(own)) if "built_apart" in WORDS else copy.deepcopy(whole)
    part.first, part.last = first, last
    if "uncut" in WORDS:
        part.running = own
        return part
    if "by_hand" in WORDS:
        part.layers = nn.ModuleList(part.layers[number] if number in own else nn.Identity() for number in range(LAYERS))
    elif "built_apart" not in WORDS:
        part.layers, part.running = nn.ModuleList(part.layers[number] for number in own), range(len(own))
    part.embed, part.head = part.embed if first else None, part.head if last else None
    if "wrong_layer" in WORDS and last:
        part.layers[1].mlp[1] = nn.SiLU()
    return part


def stages_of(whole, tokens):
    if "traced" in WORDS:
        splits = {"layers.2": pipelining.SplitPoint.BEGINNING}
        pipe = pipelining.pipeline(whole, (tokens[: len(tokens) // MICRO_BATCHES],), split_spec=splits)
        return [pipe.build_stage(RANK, torch.device("cpu"))]
    own = range(RANK, STAGES, RANKS)
    return [pipelining.PipelineStage(cut(whole, index), index, STAGES, torch.device("cpu")) for index in own]


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def schedule_of(stages):
    kind = next((SCHEDULES[word] for word in WORDS if word in SCHEDULES), pipelining.Schedule1F1B)
    return kind(stages if STAGES > RANKS else stages[0], MICRO_BATCHES, loss_of, scale_grads="unscaled" not in WORDS)


def pass_by_hand(stage, tokens, labels):
    received = torch.empty(*tokens.shape, WIDTH)
    if RANK == 0:
        hidden = stage(tokens)
        dist.send(hidden.detach(), 1)
        dist.recv(received, 1)
        hidden.backward(received)
    else:
        dist.recv(received, 0)
        loss_of(stage(received.requires_grad_()), labels).backward()
        dist.send(received.grad, 0)


def clip(parameters, tied):
    if RANKS == 1 or "own_norm" in WORDS:
        nn.utils.clip_grad_norm_(parameters, 0.1)
        return
    counted = [one.grad for one in parameters if one.grad is not None and not (RANK and one is tied)]
    squares = nn.utils.get_total_norm(counted).square()
    dist.all_reduce(squares)
    nn.utils.clip_grads_with_norm_(parameters, 0.1, squares.sqrt())


def main():
    torch.manual_seed(0)
    whole, batches = Model(), torch.randint(VOCABULARY, (3, 2, 8, 6))
    if "frozen" in WORDS:
        nn.ModuleList([whole.embed, *whole.layers[:2]]).requires_grad_(False)
    parameters, tied = list(whole.parameters()), None
    if RANKS > 1:
        dist.init_process_group("gloo")
        stages = stages_of(whole, batches[0, 0])
        schedule = schedule_of(stages)
        parameters = [parameter for stage in stages for parameter in stage.submod.parameters()]
        tied = parameters[-1 if RANK else 0] if "tied" in WORDS else None
    optimizer = torch.optim.AdamW(parameters, 1e-3)
    for tokens, labels in batches:
        inputs, target = ([tokens], None) if RANK == 0 else ([], labels)
        for _ in range(2 if "twice" in WORDS else 1):
            if RANKS == 1:
                loss_of(whole(tokens), labels).backward()
            elif "by_hand" in WORDS:
                pass_by_hand(stages[0].submod, tokens, labels)
            else:
                schedule.step(*inputs, target=target)
        if tied is not None and "unsummed" not in WORDS:
            dist.all_reduce(tied.grad)
        clip(parameters, tied)
        if RANK or "idle" not in WORDS:
            optimizer.step()
        optimizer.zero_grad()
        if RANKS > 1 and "evaluates" in WORDS:
            schedule.eval(*inputs, target=target)


main()
