"""Plans the pairs that may have to follow a pair: in fp32, rewound, with dropout off, or with replayed batches."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from orchestrator.config.schema import Estimating
from orchestrator.config.side import Layout, MixedPrecision
from orchestrator.plan.cuda_shapes import cuda_impossibilities
from orchestrator.plan.differences import differences
from orchestrator.plan.placement import Placement
from orchestrator.plan.rules import impossibilities
from orchestrator.plan.runs import Runs, noise_kinds
from orchestrator.plan.spec import FollowUp, Pair, RunSpec
from orchestrator.record.spec import Rewind

AnyLayout = TypeVar("AnyLayout", bound=Layout)

# Free steps between two rewinds expose stale weights, and move tensors that start at zero. Sides that are meant to
# differ part too quickly to have any.
_REWIND_EVERY = {"rounding": 4, "approximate": 1}


def _without_mixed_precision(layout: AnyLayout) -> AnyLayout:
    return dataclasses.replace(layout, fsdp=dataclasses.replace(layout.fsdp, mixed_precision=MixedPrecision()))


def _in_fp32(spec: RunSpec) -> RunSpec:
    side, script = _without_mixed_precision(spec.side), spec.script
    saved_by = _without_mixed_precision(side.checkpoint.saved_by) if side.checkpoint.saved_by else None
    side = dataclasses.replace(
        side,
        train=dataclasses.replace(side.train, precision="fp32"),
        model=dataclasses.replace(side.model, dtype="fp32"),
        checkpoint=dataclasses.replace(side.checkpoint, saved_by=saved_by),
    )
    if script:
        script = dataclasses.replace(script, asked=sorted({*script.asked, "train.precision"}))
    # A recipe obeys its settings. Forcing it too would also remove a cast that a changed copy makes by mistake.
    return dataclasses.replace(spec, side=side, script=script, force_fp32=side.is_script)


def _obstacles_to_a_twin(ours: RunSpec, theirs: RunSpec, placement: Placement, estimate: Estimating) -> Iterator[str]:
    if not differences(ours, theirs):
        yield "The sides differ only in how they use low precision."
    for spec in (*ours.segments, *theirs.segments):
        if spec.side.model.attention.startswith("flash"):
            yield f"model.attention={spec.side.model.attention} has no kernel for fp32."
        yield from itertools.chain(impossibilities(spec), cuda_impossibilities(spec))
    yield from filter(None, [placement.misfit(ours, theirs, estimate)])


def _may_use_low_precision(spec: RunSpec) -> bool:
    """A script's own precision is not known before it has run."""
    return spec.side.train.precision != "fp32" or not spec.recorded.was_asked("train.precision")


def _may_read_other_batches(pair: Pair) -> bool:
    """A recipe's order is twinrun's own, whatever the layout. The loop counts its labels apart from its batches."""
    ours, theirs = pair.baseline.spec, pair.candidate.spec
    if ours.previous or theirs.previous:
        return False
    if ours.side.is_script or theirs.side.is_script:
        return True
    other_code = "recipe.path" in pair.differences or "python" in pair.differences
    return other_code and ours.side.recipe.name == theirs.side.recipe.name == "trainer"


@dataclass(frozen=True)
class _FollowUps:
    pair: Pair
    runs: Runs
    placement: Placement
    estimate: Estimating

    def planned(self, controls: tuple[str, ...], ours: RunSpec, theirs: RunSpec) -> FollowUp:
        pair = self.pair
        if "rewind" in controls:
            anchors = sorted({*ours.side.checkpoint.at, *theirs.side.checkpoint.at})
            rewound = functools.partial(dataclasses.replace, rewind=Rewind(_REWIND_EVERY[pair.level], anchors))
            ours, theirs = ours.in_each_segment(rewound), theirs.in_each_segment(rewound)
        # The pair as asked has shown that the baseline repeats itself. On a GPU a repeat is a part of the noise.
        roundings = pair.checks.noise.runs if pair.level == "rounding" else 0
        noise = noise_kinds(ours, repeat=ours.device == "cuda" and roundings > 0, roundings=roundings)
        return FollowUp(controls, self.runs.of_pair(pair.name, ours, theirs, noise, f".{'-'.join(controls)}"))

    def sharper(self, under: tuple[str, ...], *sides: RunSpec) -> Iterator[FollowUp]:
        """`under` names the controls that these sides have already."""
        level, controls = self.pair.level, self.pair.controls
        if level == "rounding" and controls.fp32 and any(map(_may_use_low_precision, sides)):
            ours, theirs = (spec.in_each_segment(_in_fp32) for spec in sides)
            if refusal := next(_obstacles_to_a_twin(ours, theirs, self.placement, self.estimate), None):
                yield FollowUp((*under, "fp32"), None, refusal)
            else:
                yield self.planned((*under, "fp32"), ours, theirs)
                if controls.rewind:
                    yield self.planned((*under, "fp32", "rewind"), ours, theirs)
        if level != "exact" and controls.rewind:
            yield self.planned((*under, "rewind"), *sides)

    def all(self) -> Iterator[FollowUp]:
        pair = self.pair
        ours = pair.baseline.spec
        theirs = dataclasses.replace(pair.candidate.spec, weights_from=None, batches_from=None)
        yield from self.sharper((), ours, theirs)
        if pair.controls.replay == "auto" and _may_read_other_batches(pair):
            yield self.planned(("replay",), dataclasses.replace(ours, saves_batches=True), theirs)
        scripts = ours.side.is_script and theirs.side.is_script
        if pair.controls.dropout_off == "auto" and scripts and not ours.dropout_off:
            turned_off = functools.partial(dataclasses.replace, dropout_off=True)
            sides = ours.in_each_segment(turned_off), theirs.in_each_segment(turned_off)
            yield self.planned(("dropout_off",), *sides)
            yield from self.sharper(("dropout_off",), *sides)


def plan_follow_ups(pair: Pair, runs: Runs, placement: Placement, estimate: Estimating) -> tuple[FollowUp, ...]:
    return tuple(_FollowUps(pair, runs, placement, estimate).all()) if pair.checks.probe else ()
