"""Adds the ranks' own probe files up into one record that does not depend on the layout.

Ranks never talk to each other on the probe's behalf. Each says which region of a tensor it sketched:
different regions are shards, and add up; equal regions are replicas, and are compared.
"""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from orchestrator.record import files
from orchestrator.record.run import BadRecord
from orchestrator.record.tensor_file import write_tensors
from orchestrator.record.trace import Step, read_file

Tensors = dict[str, torch.Tensor]


def _merge_quantity(ranks: list[Step], quantity: str) -> Tensors:
    sketch, squares, bits, region, share = (
        torch.stack([rank[f"{quantity}.{field}"] for rank in ranks])
        for field in ("sketch", "squares", "bits", "region", "share")
    )
    # For each rank and tensor, the lowest rank that holds the same region.
    owner = torch.stack([(region == own).int().argmax(0) for own in region])
    counted = owner == torch.arange(len(ranks))[:, None]
    rows = torch.arange(region.shape[1])
    apart = (sketch - sketch[owner, rows]).norm(dim=2).where(~counted, -1.0)
    spread, furthest = apart.max(0)
    covered = (share * counted).sum(0)
    if not bool(((covered == 0) | ((covered - 1).abs() < 1e-9)).all()):
        raise BadRecord(f"the ranks' shards do not add up to whole tensors ({quantity})")
    return {
        "sketch": sketch.where(counted[:, :, None], 0.0).sum(0),
        "squares": squares.where(counted, 0.0).sum(0),
        "bits": (bits * counted).sum(0),
        "seen": (covered > 0).long(),
        "spread": spread.clamp(min=0),
        "spread_ranks": torch.stack([owner[furthest, rows], furthest], dim=1),
    }


def _merge_batch(ranks: list[Step]) -> tuple[torch.Tensor, int]:
    """One hash for each row and input, and the number of ranks that saw each row (the tp replicas)."""
    groups: dict[tuple[int, ...], torch.Tensor] = {}
    for number, rank in enumerate(ranks):
        peers = tuple(rank.notes["sequence_ranks"] or [number])  # cp ranks hold parts of the same rows
        if (
            rank.notes["inputs"] != ranks[0].notes["inputs"]
            or groups.get(peers, rank["batch"]).shape != rank["batch"].shape
        ):
            raise BadRecord("the ranks gave their models different kinds of inputs")
        groups[peers] = groups.get(peers, 0) + rank["batch"]
    rows = torch.cat(list(groups.values()))
    return rows, math.gcd(*Counter(map(tuple, rows.tolist())).values()) or 1


def _merge_activations(ranks: list[Step], quantity: str, copies: int) -> tuple[Tensors, dict[str, Any]]:
    """Only what every rank saw at every micro-batch, at one width, is comparable with another layout."""
    widths = [rank.notes[quantity] for rank in ranks]
    common = {name: width for name, width in widths[0].items() if all(other.get(name) == width for other in widths)}
    places = [{name: row for row, name in enumerate(own)} for own in widths]
    tensors = {
        field: torch.stack(
            [
                rank[f"{quantity}.{field}"][[place[name] for name in common]]
                for rank, place in zip(ranks, places, strict=True)
            ]
        ).sum(0)
        for field in ("sketch", "choices")
    }
    merged = {
        f"{quantity}.sketch": (tensors["sketch"] / copies).float(),
        f"{quantity}.choices": tensors["choices"] // copies,
    }
    return merged, {quantity: common}


def _with_later_tensors(rank: Step, count: int) -> Step:
    """Adds empty rows for the tensors that joined training after this step."""

    def padded(name: str, table: torch.Tensor) -> torch.Tensor:
        if name.partition(".")[0] not in ("gradient", "clipping", "weights", "lr") or len(table) == count:
            return table
        return torch.cat(
            [table, table.new_full((count - len(table), *table.shape[1:]), math.nan if name == "lr" else 0)]
        )

    return Step({name: padded(name, table) for name, table in rank.tensors.items()}, rank.notes)


def _named(quantity: str, merged: Tensors) -> Tensors:
    return {f"{quantity}.{field}": value.float() if field == "sketch" else value for field, value in merged.items()}


def _write_state(folder: Path, moment: str, step: int, weights: Tensors, ranks: list[Step]) -> None:
    keys = ranks[0].notes["keys"]
    if any(rank.notes["keys"] != keys for rank in ranks):
        raise BadRecord("the ranks' optimizers hold different kinds of state")
    merged = {"weights": weights} | {key: _merge_quantity(ranks, key) for key in keys}
    tensors = {name: table for key, found in merged.items() for name, table in _named(key, found).items()}
    write_tensors(folder / files.probe_state(moment, step), tensors, {"keys": keys})


def merge_ranks(folder: Path, world_size: int, steps: range, *, saved: bool) -> None:
    """`steps` start after 1 for a resumed run, whose folder already holds the record of the earlier ones."""

    def read(step: int | str) -> list[Step]:
        return [read_file(folder / files.rank_step(rank, step)) for rank in range(world_size)]

    ranks = read(0)
    if any(rank.notes != ranks[0].notes for rank in ranks):
        raise BadRecord("the ranks hold different sets of parameters")
    before = _merge_quantity(ranks, "weights")
    if steps[0] == 1:
        write_tensors(folder / files.probe_step(0), _named("weights", before), ranks[0].notes)
    elif list(read_file(folder / files.probe_step(0)).notes["parameters"]) != list(ranks[0].notes["parameters"]):
        raise BadRecord("the resumed model has other parameters than the saved one")
    else:
        _write_state(folder, "loaded", steps[0] - 1, before, read("loaded"))
    for step in steps:
        ranks = read(step)
        known = len(ranks[0]["lr"])
        ranks = [_with_later_tensors(rank, len(before["sketch"])) for rank in ranks]
        after = {
            field: torch.cat([found[:known], before[field][known:]])
            for field, found in _merge_quantity(ranks, "weights").items()
        }
        # Sketches are linear, so no rank ever keeps a copy of its weights to find the update.
        tensors = _named("update", after | {"sketch": after["sketch"] - before["sketch"]})
        for quantity in ("gradient", "clipping"):
            tensors |= _named(quantity, _merge_quantity(ranks, quantity))
        tensors["batch"], copies = _merge_batch(ranks)
        tensors["lr"] = ranks[0]["lr"]
        notes = {"inputs": ranks[0].notes["inputs"], "copies": copies}
        for quantity in ("output", "module", "routing"):
            merged, names = _merge_activations(ranks, quantity, copies)
            tensors |= merged
            notes |= names
        write_tensors(folder / files.probe_step(step), tensors, notes)
        before = after
    if saved:
        _write_state(folder, "saved", steps[-1], before, read("saved"))
