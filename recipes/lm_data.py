"""The rows that a recipe trains on: the same ones, in the same order, whatever the layout."""

import itertools
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

IGNORED = -100
Document = tuple[list[int], list[int]]  # token ids and labels
Row = dict[str, torch.Tensor]

_WHO = ("The baker", "A sailor", "Our neighbour", "The night guard", "An old teacher", "The driver", "A small child")
_DID = ("counted", "carried", "painted", "lost", "repaired", "sold", "measured", "borrowed", "hid")
_WHAT = ("ropes", "lamps", "green apples", "wooden boxes", "letters", "bicycles", "stones", "empty jars")
_WHERE = ("near the bridge", "before dawn", "in the market", "behind the mill", "on the last train", "during the storm")


class Tokenizer:
    """The model's own tokenizer, or UTF-8 bytes for a model that has none."""

    def __init__(self, folder: str | None) -> None:
        self.encode: Callable[[str], list[int]] = lambda text: list(text.encode())
        self.pad, self.end = 256, 257
        if folder:
            own = AutoTokenizer.from_pretrained(folder)
            self.encode = lambda text: own.encode(text, add_special_tokens=False)
            self.end = own.eos_token_id or 0
            self.pad = self.end if own.pad_token_id is None else own.pad_token_id


def _masked(prompt: list[int], answer: list[int]) -> Document:
    return prompt + answer, [IGNORED] * len(prompt) + answer


def _builtin(tokenizer: Tokenizer, seq_len: int, seed: int) -> Iterator[Document]:
    """Uneven lengths and masked prompts give each rank and micro-batch its own number of counted tokens."""
    rng = random.Random(seed)
    while True:
        length = rng.randint(max(3, seq_len // 4), seq_len)
        tokens: list[int] = []
        while len(tokens) < length:
            words = rng.choice(_WHO), rng.choice(_DID), str(rng.randint(2, 99)), rng.choice(_WHAT), rng.choice(_WHERE)
            tokens += tokenizer.encode(" ".join(words) + ". ")
        prompt = rng.randint(1, length // 2)
        yield _masked(tokens[:prompt], [*tokens[prompt : length - 1], tokenizer.end])


def _from_file(tokenizer: Tokenizer, path: Path) -> Iterator[Document]:
    with path.open(encoding="utf-8") as file:
        for record in map(json.loads, file):
            if "input_ids" in record:
                yield record["input_ids"], record["labels"]
            else:
                yield _masked(tokenizer.encode(record["prompt"]), [*tokenizer.encode(record["text"]), tokenizer.end])


def _padded(document: Document, seq_len: int, pad: int, side: str) -> Row:
    def fill(values: list[int], filler: int) -> torch.Tensor:
        values = values[:seq_len]
        padding = [filler] * (seq_len - len(values))
        return torch.tensor(padding + values if side == "left" else values + padding)

    ids, labels = document
    labels = [IGNORED, *labels[1:]]  # nothing comes before the first token to predict it from
    return {"input_ids": fill(ids, pad), "labels": fill(labels, IGNORED), "attention_mask": fill([1] * len(ids), 0)}


def _packed(documents: Iterator[Document], seq_len: int) -> Iterator[Row]:
    """Documents end to end. Positions restart with each, which is how the model learns where they end."""
    while True:
        row: dict[str, list[int]] = {"input_ids": [], "labels": [], "position_ids": []}
        while len(row["input_ids"]) < seq_len:
            ids, labels = next(documents)
            row["input_ids"] += ids
            row["labels"] += [IGNORED, *labels[1:]]
            row["position_ids"] += range(len(ids))
        yield {name: torch.tensor(values[:seq_len]) for name, values in row.items()}


def build_rows(settings: dict[str, Any], folder: Path) -> list[Row]:
    """One epoch: `data.rows` rows, or else one for each sample of each step. A short file is repeated."""
    data, train = settings["side"]["data"], settings["side"]["train"]
    tokenizer, seq_len = Tokenizer(settings["model"]["tokenizer"]), train["seq_len"]
    documents: Iterator[Document] = _builtin(tokenizer, seq_len, train["seed"])
    if data["path"]:
        documents = itertools.cycle(_from_file(tokenizer, folder / "data.jsonl"))
    if data["packing"]:
        rows = _packed(documents, seq_len)
    else:
        rows = (_padded(document, seq_len, tokenizer.pad, data["padding"]) for document in documents)
    chosen = list(itertools.islice(rows, data["rows"] or train["steps"] * train["global_batch"]))
    for start in range(0, len(chosen), train["global_batch"]):
        if all((row["labels"] == IGNORED).all() for row in chosen[start : start + train["global_batch"]]):
            step = start // train["global_batch"] + 1
            raise ValueError(f"Step {step} has no token to learn: its prompts fill the rows. Raise train.seq_len.")
    return chosen


def epoch_order(settings: dict[str, Any], rows: int, epoch: int) -> list[int]:
    """With `data.rows` there are several epochs, and each is shuffled as the Trainer would shuffle it."""
    if not settings["side"]["data"]["rows"]:
        return list(range(rows))
    return torch.randperm(
        rows, generator=torch.Generator().manual_seed(settings["side"]["train"]["seed"] + epoch)
    ).tolist()
