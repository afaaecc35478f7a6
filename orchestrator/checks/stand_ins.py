"""Follow-ups that make the two sides share their randomness or their batches, so that the rest can be compared.

With dropout off, the follow-up stands in for a pair that had no verdict, and may have follow-ups of its own.
With the batches replayed, it only adds to a failure.
"""

import dataclasses
from collections.abc import Sequence

from orchestrator.checks.replayed import OWN_DATA
from orchestrator.checks.verdict import FollowUpResult, Judgement

DROPOUT_OFF, REPLAY = ("dropout_off",), ("replay",)


def stand_in(done: Sequence[FollowUpResult]) -> FollowUpResult | None:
    return next((result for result in done if result.controls == DROPOUT_OFF), None)


def following_the_stand_in(done: Sequence[FollowUpResult]) -> list[FollowUpResult]:
    """Its own follow-ups, named as if it were the pair."""
    later = (result for result in done if result.controls != DROPOUT_OFF)
    return [dataclasses.replace(result, controls=result.controls[1:]) for result in later]


def with_dropout_off(judgement: Judgement) -> Judgement:
    said = "The sides drew other dropout masks, so this verdict is of the pair with dropout off."
    return judgement if judgement.unshared == "dropout" else _adding(judgement, said)


def _adding(judgement: Judgement, sentence: str) -> Judgement:
    return dataclasses.replace(judgement, reason=f"{judgement.reason} {sentence}")


def with_replay(asked: Judgement, replayed: Judgement) -> Judgement:
    """The failure in the batch, and what the same batches showed."""
    if replayed.verdict == "pass":
        weak = ", but the check is weak" if replayed.sensitivity and replayed.sensitivity.weak else ""
        said = (
            f"Given the baseline's batches, nothing else differs{weak}. "
            "If the order of the data may differ, add controls.replay=true."
        )
    elif [check.name for check in replayed.checks if check.verdict in ("fail", "error")] == [OWN_DATA]:
        said = f"Given the baseline's batches, nothing else differs, but {replayed.diagnosis[0]}."
    elif replayed.verdict == "fail":
        said = f"Given the baseline's batches, it fails too: {replayed.reason}"
    elif replayed.obstacles:
        said = (
            "Given the baseline's batches, the check is too blunt to say more; controls.replay=true would sharpen it."
        )
    else:
        said = f"Given the baseline's batches, it has no verdict: {replayed.reason}"
    return _adding(asked, said)
