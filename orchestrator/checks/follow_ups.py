"""Which follow-up a pair needs next, and the one verdict that the pair and its follow-ups give together."""

import dataclasses
from collections.abc import Sequence

from orchestrator.checks.diagnosis.explain import first_difference
from orchestrator.checks.effect import not_checked, reason_of_a_pass
from orchestrator.checks.stand_ins import (
    DROPOUT_OFF,
    REPLAY,
    following_the_stand_in,
    stand_in,
    with_dropout_off,
    with_replay,
)
from orchestrator.checks.verdict import Check, FollowUpResult, Judgement
from orchestrator.config.schema import Controls

FP32, REWIND, BOTH = ("fp32",), ("rewind",), ("fp32", "rewind")
_HOW = {FP32: "in fp32", REWIND: "with the weights put back", BOTH: "in fp32 with the weights put back"}
_DESPITE = {
    "kinks": "The runs part at a kink, and agree with the weights put back and their kinks smoothed",
    "drift": "The runs drift apart, and agree with the weights put back",
}
_FREE_STEPS = 4  # before the first rewind, at the most
_SHORT = 20  # steps. The twin of a longer run would drift too, so it starts with rewinds


def _has_a_verdict(judgement: Judgement) -> bool:
    """Whether the runs were compared, even if too bluntly."""
    return judgement.verdict in ("pass", "fail") or bool(judgement.obstacles)


def _sharper(
    asked: Judgement, done: Sequence[FollowUpResult], controls: Controls, steps: int, low_precision: bool
) -> list[tuple[str, ...]]:
    compared = [result for result in done if _has_a_verdict(result.judgement)]
    if any("rewind" in result.controls for result in compared):
        return []
    latest = compared[-1].judgement if compared else asked
    rewinds = controls.rewind is True or bool(latest.obstacles & {"drift", "kinks"})
    if compared:
        return [BOTH] if rewinds else []
    tried_a_twin = any("fp32" in result.controls for result in done)
    wants_a_twin = "precision" in asked.obstacles or (controls.fp32 is True and low_precision)
    twins = [BOTH, FP32] if steps > _SHORT or controls.rewind is True else [FP32]
    return [*(twins if wants_a_twin and not tried_a_twin else []), *([REWIND] if rewinds else [])]


def next_follow_up(
    asked: Judgement, done: Sequence[FollowUpResult], controls: Controls, *, steps: int, low_precision: bool
) -> list[tuple[str, ...]]:
    """The follow-ups that would serve next, the best first. Nothing if the verdict is as sharp as it can be."""
    if standing_in := stand_in(done):
        later = following_the_stand_in(done)
        own = next_follow_up(standing_in.judgement, later, controls, steps=steps, low_precision=low_precision)
        return [(*DROPOUT_OFF, *one) for one in own]
    if asked.unshared == "dropout":
        return [DROPOUT_OFF]
    if done and done[0].controls == REPLAY:
        return []
    if not _has_a_verdict(asked):
        return []
    wanted = _sharper(asked, done, controls, steps, low_precision)
    if asked.chance:  # a twin cannot settle that, since it also lacks any fault of low precision
        wanted.append(REWIND)
    if asked.unshared == "batches" and not done:
        wanted.insert(0, REPLAY)
    tried = {result.controls for result in done}
    return [one for one in dict.fromkeys(wanted) if one not in tried]


def _without_artefact(result: FollowUpResult, before: Judgement) -> FollowUpResult:
    """Until the first rewind only the kinks are new, so a step that was sharp and agreed cannot really fail."""
    first = result.judgement.first_divergence
    if "rewind" not in result.controls or first is None or first.step > _FREE_STEPS:
        return result
    if not before.sharp_steps.issuperset(range(1, first.step + 1)):
        return result
    reason = "The smooth derivative of ReLU and max pooling did not reach both sides alike."
    return dataclasses.replace(result, judgement=Judgement("error", reason))


def _stands(judgement: Judgement, controls: tuple[str, ...], results: list[FollowUpResult]) -> bool:
    """A failure that may be chance gives way to the verdict of the same pair with no kinks and no drift."""
    smoothed = [result.judgement.verdict for result in results if result.controls == (*controls, "rewind")]
    settled = judgement.chance is not None and smoothed in (["pass"], ["fail"])
    return judgement.verdict == "fail" and not settled


def _failure(asked: Judgement, results: list[FollowUpResult], low_precision: Check | None) -> Judgement | None:
    """The earliest failure."""
    failures = [asked] if _stands(asked, (), results) else []
    for result in results:
        if _stands(found := result.judgement, result.controls, results):
            shown = f"this shows {_HOW[result.controls]}"
            reason = f"{found.reason.removesuffix('.')} ({shown})."
            failures.append(dataclasses.replace(found, reason=reason, notes=asked.notes))
    if low_precision and (first := low_precision.divergence):
        reason, findings = first_difference(first, low_precision.findings[0]), low_precision.findings
        failures.append(Judgement("fail", reason, asked.checks, first, findings, notes=asked.notes, maps=asked.maps))
    return min(failures, key=lambda one: one.first_divergence.order if one.first_divergence else (0, 0), default=None)


def _sharpened(asked: Judgement, sharpest: FollowUpResult, unmade: tuple[str, ...]) -> Judgement:
    """A pass with the follow-up's sensitivity, and with its checks where the pair's own could not tell."""
    found = sharpest.judgement
    sharp = {check.name: check for check in found.checks}
    checks = (sharp.get(check.name, check) if check.verdict in ("fail", "error") else check for check in asked.checks)
    base = found if asked.verdict == "fail" else asked
    passed = Judgement(
        "pass",
        "",
        tuple(checks),
        sensitivity=found.sensitivity,
        notes=asked.notes,
        unproven=base.unproven,
        not_checked=tuple(dict.fromkeys((*base.not_checked, *found.not_checked, *unmade))),
        bit_identical=asked.bit_identical,
        maps=found.maps,
    )
    lead = f"The runs agree, and they also agree {_HOW[sharpest.controls]}"
    if asked.chance:
        lead = _DESPITE[asked.chance]
        lead += ", and in fp32" if "fp32" in sharpest.controls else ""
    return dataclasses.replace(passed, reason=reason_of_a_pass(passed, lead))


def _worst(judgement: Judgement) -> tuple[int, float]:
    found = judgement.sensitivity
    assert found
    return sum(last - first + 1 for first, last in found.weak_steps), found.all_steps


def _agreed(asked: Judgement, results: list[FollowUpResult], low_precision: Check | None) -> Judgement:
    passes = [result for result in results if result.judgement.verdict == "pass" and result.judgement.sensitivity]
    judgement = asked
    if passes:
        sharpest = min(reversed(passes), key=lambda result: _worst(result.judgement))
        judgement = _sharpened(asked, sharpest, not_checked([low_precision] if low_precision else []))
    for result in results:
        if not _has_a_verdict(result.judgement):
            why = f"It could not be repeated {_HOW[result.controls]}: {result.judgement.reason}"
            judgement = dataclasses.replace(judgement, reason=f"{judgement.reason} {why}")
    return judgement


def with_follow_ups(asked: Judgement, done: Sequence[FollowUpResult], low_precision: Check | None) -> Judgement:
    """A pair fails if any of its follow-ups does, and its sensitivity is the sharpest that they reached."""
    if standing_in := stand_in(done):
        judgement = with_follow_ups(standing_in.judgement, following_the_stand_in(done), low_precision)
        return dataclasses.replace(with_dropout_off(judgement), follow_ups=tuple(done))
    if done and done[0].controls == REPLAY:
        return dataclasses.replace(with_replay(asked, done[0].judgement), follow_ups=tuple(done))
    twin = next((result.judgement for result in done if result.controls == FP32), asked)
    results = [_without_artefact(result, twin if result.controls == BOTH else asked) for result in done]
    judgement = _failure(asked, results, low_precision) or _agreed(asked, results, low_precision)
    checks = (*judgement.checks, *filter(None, [low_precision]))
    return dataclasses.replace(judgement, checks=checks, follow_ups=tuple(results))
