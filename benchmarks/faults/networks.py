"""Trains a small classifier of one of several kinds, on one process or under torchrun, on data made from a seed."""

import argparse
import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

ROWS, CLASSES, WIDTH = 16, 10, 16  # the rows are those of a step, over all ranks
IMAGE, TOKENS = (3, 8, 8), 8


def mlp() -> nn.Module:
    layers = nn.Linear(torch.Size(IMAGE).numel(), 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, CLASSES)
    return nn.Sequential(nn.Flatten(), *layers)


def pooling() -> nn.Module:
    first = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, WIDTH, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(4 * WIDTH, CLASSES))


def groupnorm() -> nn.Module:
    first = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU()
    second = nn.Conv2d(8, WIDTH, 3, stride=2, padding=1), nn.GroupNorm(4, WIDTH), nn.ReLU()
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, CLASSES))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


class EncoderDecoder(nn.Module):
    """Reads a row, and writes it backwards."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.positions = nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        memory = self.encoder(self.embedding(tokens) + self.positions)
        written = nn.functional.pad(tokens.flip(1)[:, :-1], (1, 0))
        causal = nn.Transformer.generate_square_subsequent_mask(TOKENS, tokens.device)
        return self.head(self.decoder(self.embedding(written) + self.positions, memory, causal, tgt_is_causal=True))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "mlp": mlp,
    "pooling": pooling,
    "groupnorm": groupnorm,
    "lstm": Recurrent,
    "encoder-decoder": EncoderDecoder,
}


def draw_batch(network: str, patterns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The inputs and targets of a whole step. An image is its class's pattern under heavy noise."""
    tokens = torch.randint(CLASSES, (ROWS, TOKENS))
    if network == "lstm":
        return tokens, tokens.cummax(1).values
    if network == "encoder-decoder":
        return tokens, tokens.flip(1)
    classes = tokens[:, 0]
    return 0.3 * patterns[classes] + torch.randn(ROWS, *IMAGE), classes


def distribute(model: nn.Module, how: str, device: torch.device) -> Any:
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if how == "fsdp":
        fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    return model


def average_gradients(model: nn.Module) -> None:
    for parameter in model.parameters():
        assert parameter.grad is not None
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()


def build_optimizer(model: nn.Module, options: argparse.Namespace) -> torch.optim.Optimizer:
    if options.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), options.lr, momentum=0.9, weight_decay=1e-4, fused=options.fused)
    return torch.optim.AdamW(model.parameters(), options.lr, fused=options.fused)


def train(options: argparse.Namespace, device: torch.device, rank: int, ranks: int) -> None:
    torch.manual_seed(options.seed)
    layout = torch.channels_last if options.channels_last else torch.preserve_format
    network: Any = NETWORKS[options.network]()
    model = distribute(network.to(device, memory_format=layout), options.reduce, device)
    optimizer, patterns = build_optimizer(model, options), torch.randn(CLASSES, *IMAGE)
    for _ in range(options.steps):
        inputs, targets = (whole[rank::ranks].to(device) for whole in draw_batch(options.network, patterns))
        micro_batches = zip(inputs.chunk(options.accumulate), targets.chunk(options.accumulate), strict=True)
        for number, (rows, wanted) in enumerate(micro_batches, 1):
            waits = options.reduce == "ddp" and number < options.accumulate
            with model.no_sync() if waits else contextlib.nullcontext():
                with torch.autocast(device.type, torch.bfloat16, enabled=options.bf16):
                    logits = model(rows.to(memory_format=layout))
                loss = nn.functional.cross_entropy(logits.float().flatten(0, -2), wanted.flatten())
                (loss / options.accumulate).backward()
        if options.reduce == "by-hand":
            average_gradients(model)
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("--optimizer", choices=("adamw", "sgd"), default="adamw")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--reduce", choices=("ddp", "fsdp", "by-hand"), help="how several ranks share their gradients")
    for flag in ("--bf16", "--channels-last", "--fused"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
    if not options.reduce:
        train(options, device, rank=0, ranks=1)
        return
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(options, device, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
