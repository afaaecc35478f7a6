"""Which follow-ups are planned and chosen, and the verdict that they give together. Nothing here trains."""

import dataclasses
import math

import pytest
import torch
from torch.nn import functional

from orchestrator.checks.finding import Check, Divergence, Sensitivity
from orchestrator.checks.follow_ups import BOTH, FP32, REWIND, next_follow_up, with_follow_ups
from orchestrator.checks.proof import check_feature
from orchestrator.checks.verdict import FollowUpResult, Judgement
from orchestrator.config.schema import Controls
from orchestrator.worker.controls import smooth_kinks
from tests.support import plan_for
from tests.synthetic import DP, STEPS, Draft, Pairing, draw

BF16 = "train.precision=bf16"


def passed(*obstacles, weak=((1, 10),)):
    caught = 0.5 if weak else 1e-5
    sensitivity = Sensitivity(caught, caught, caught, caught, (), f"above {caught}", bool(weak), weak)
    return Judgement("pass", "They agree.", sensitivity=sensitivity, obstacles=frozenset(obstacles))


def failed(step, **more):
    return Judgement("fail", f"They differ at step {step}.", first_divergence=Divergence(step, "gradient"), **more)


SHARP, CRASHED = passed(weak=()), Judgement("error", "The baseline ran out of memory.")


@pytest.mark.parametrize(
    ("asked", "done", "steps", "wanted"),
    [
        (SHARP, [], 10, []),
        (CRASHED, [], 10, []),
        (passed("precision"), [], 10, [FP32]),
        (passed("precision", "drift"), [], 200, [BOTH, FP32, REWIND]),
        (passed("precision", "drift"), [(FP32, SHARP)], 10, []),
        (passed("precision"), [(FP32, passed("drift"))], 10, [BOTH]),
        (passed("precision", "drift"), [(FP32, CRASHED)], 10, [REWIND]),
        (dataclasses.replace(passed("precision", "kinks"), chance="kinks"), [(FP32, SHARP)], 10, [REWIND]),
        (passed("drift"), [(REWIND, passed("drift"))], 200, []),
    ],
)
def test_the_next_follow_up_is_the_one_that_removes_what_is_left(asked, done, steps, wanted):
    results = [FollowUpResult(*one) for one in done]
    assert next_follow_up(asked, results, Controls(), steps=steps, low_precision=True) == wanted


def together(asked, *done):
    return with_follow_ups(asked, [FollowUpResult(*one) for one in done], None)


def test_a_sharp_twin_does_not_excuse_the_pair_as_asked():
    assert together(failed(7), (BOTH, SHARP)).verdict == "fail"


def test_a_pass_says_when_low_precision_could_not_be_checked():
    unmade = Check("low_precision", "not_checked", "the twin starts from other weights")
    found = with_follow_ups(passed("precision"), [FollowUpResult(FP32, SHARP)], unmade)
    assert (found.verdict, found.not_checked, "low_precision" in found.reason) == ("pass", ("low_precision",), True)


def test_the_earliest_failure_is_the_one_named():
    found = together(failed(7), (FP32, failed(6)))
    assert (found.first_divergence.step, "this shows in fp32" in found.reason) == (6, True)


def test_a_twin_that_cannot_run_leaves_a_weak_pass_that_says_why():
    found = together(passed("precision"), (FP32, CRASHED))
    assert (found.verdict, found.sensitivity.weak, "ran out of memory" in found.reason) == ("pass", True, True)


@pytest.mark.parametrize(
    ("follow_up", "verdict"), [((REWIND, SHARP), "pass"), ((REWIND, CRASHED), "fail"), ((BOTH, SHARP), "fail")]
)
def test_a_failure_at_a_kink_stands_until_the_same_pair_with_no_kinks_has_passed(follow_up, verdict):
    assert together(failed(2, chance="kinks"), follow_up).verdict == verdict


def planned(*overrides):
    (pair,) = plan_for(*overrides).pairs
    return {one.controls: one for one in pair.follow_ups}


@pytest.mark.parametrize(
    ("overrides", "controls"),
    [
        ([DP], [REWIND]),
        ([DP, BF16], [FP32, BOTH, REWIND]),
        ([DP, BF16, "controls.rewind=false"], [FP32]),
        ([DP, BF16, "controls.rewind=false", "controls.fp32=false"], []),
        (["candidate.train.activation_checkpointing=true", BF16], []),
    ],
)
def test_only_follow_ups_that_could_help_are_planned(overrides, controls):
    assert list(planned(*overrides)) == controls


def test_a_twin_that_would_be_no_pair_is_refused_with_the_reason():
    policy = "candidate.fsdp.mixed_precision={param:bf16,reduce:fp32}"
    twin = planned(BF16, "parallelism.dp_shard=2", "recipe=loop", policy, "checks.level=rounding")[FP32]
    assert (twin.runs, "differ only in how they use low precision" in twin.refusal) == (None, True)


def test_a_sweep_shares_the_baseline_of_its_follow_ups():
    pairs = plan_for("candidate.parallelism.dp_shard=2,4", BF16).pairs
    assert len({pair.follow_ups[0].runs.baseline.folder for pair in pairs}) == 1


def test_a_twin_that_kept_its_low_precision_is_not_believed(tmp_path):
    twin = Pairing().pair.follow_ups[0].runs
    drafts = [Draft.of(run.spec.settings) for run in (twin.baseline, twin.candidate)]
    for report in drafts[1].reports:
        report["observed"]["compute_dtypes"] = ["bf16"]
    check = check_feature(*(draft.run(tmp_path / str(number)) for number, draft in enumerate(drafts)))
    assert (check.verdict, "bf16" in check.summary) == ("error", True)


def test_a_pass_names_the_steps_at_which_it_is_blind(tmp_path):
    found = Pairing(rounding=lambda step: 1e-2 if step >= 3 else 1e-7).judge(tmp_path)
    assert (found.verdict, found.sensitivity.weak_steps, found.obstacles) == ("pass", ((3, STEPS),), {"drift"})
    assert "weak at steps 3 to 4" in found.reason


@pytest.mark.parametrize(
    ("noise_before", "spike", "chance"), [(0.3, 50.0, "drift"), (1e-4, 50.0, None), (0.3, math.nan, None)]
)
def test_only_a_finite_spike_in_runs_that_have_parted_may_be_chance(tmp_path, noise_before, spike, chance):
    pairing = Pairing(rounding=lambda step: noise_before if step >= 3 else 1e-7)
    for rank in pairing.candidate.steps:
        rank[STEPS]["gradient.sketch"][1] *= spike
    found = pairing.judge(tmp_path)
    assert (found.verdict, found.first_divergence.step, found.chance) == ("fail", STEPS, chance)


def test_a_lost_decay_shows_far_below_the_limit_on_an_update(tmp_path):
    pairing = Pairing(rounding=lambda step: 1e-3)
    assert pairing.judge(tmp_path / "right").verdict == "pass"
    for rank in pairing.candidate.steps:
        for step in range(1, STEPS + 1):
            rank[step]["weights.sketch"][1] += 4e-5 * step * draw(0)[1]
    found = pairing.judge(tmp_path / "wrong")
    assert (found.verdict, "another weight decay" in found.reason) == ("fail", True), found.reason


@pytest.mark.parametrize(("dims", "settings"), [(1, (3, 2, 1)), (2, (2,)), (2, (3, 2, 1, 1, True)), (3, (2, 1, 0, 2))])
def test_a_smoothed_pool_keeps_its_values_and_all_of_its_gradient(dims, settings):
    original = getattr(functional, f"max_pool{dims}d")
    inputs = torch.randn(2, 3, *[6] * dims, generator=torch.Generator().manual_seed(0), requires_grad=True)
    pooled = smooth_kinks._max_pool(dims, original, inputs, *settings)
    pooled.sum().backward()
    assert torch.equal(pooled, original(inputs, *settings))
    assert math.isclose(inputs.grad.sum(), pooled.numel(), rel_tol=1e-5)
