"""Scripts that resume, average and save their weights, on real ranks."""

import pytest

from benchmarks.pairs import launch_pairs
from orchestrator.config.overrides import format_value
from orchestrator.errors import UsageError
from tests.selection import cases, selected_cases
from tests.support import SCRIPTS, plan_for, setting
from tests.test_scripts import all_said

SCRIPT = setting("recipe.path", SCRIPTS / "lifecycle.py")
EXACT = "checks.level=exact"
RESTART = "candidate.checkpoint.at=[2]", "recipe.resume_args=resume"
SAVES, KEEPS = "saves_every=1", "ema shadow ships"
DP, SHARDED = "candidate.parallelism.dp_replicate=2", "candidate.parallelism.dp_shard=2"


def pair(both, candidate, *overrides):
    words = f"out={{output_dir}} {both}"
    arguments = [f"recipe.args={format_value(words)}"]
    if candidate:
        arguments.append(f"candidate.recipe.args={format_value(f'{words} {candidate}')}")
    return [SCRIPT, *arguments, *overrides]


def rebuilt(both, fault="", *overrides):
    return pair(both, f"keeps=2 rebuilds=2 {fault}", EXACT, *overrides)


# Overrides; the verdict, or the step and the quantity of a failure; and what the report must say.
CASES = {
    "rebuilt": (rebuilt("gain dropout ema"), "pass", "came back bit for bit"),
    "rebuilt, replicas": (rebuilt("", "", "parallelism.dp_replicate=2"), "pass", "came back bit for bit"),
    "rebuilt, rewound": (pair("", "keeps=4 rebuilds=4", "controls.rewind=true"), "pass", "with the weights put back"),
    "assigned": (pair("", "keeps=2 reloads=2 assigns", EXACT), "pass", "came back bit for bit"),
    "moments lost": (rebuilt("", "forgets_moments"), (3, "checkpoint"), "is empty after loading"),
    "weights rounded": (rebuilt("", "rounds_weights"), (3, "checkpoint"), "the loaded value of 0.weight is not"),
    "schedule lost": (rebuilt("", "forgets_schedule"), (4, "update"), "the state of the learning rate's schedule"),
    "random state lost": (rebuilt("gain dropout ema", "forgets_random"), (3, "forward"), "hold the generators' state"),
    "place lost": (rebuilt("", "forgets_place"), (3, "batch"), "until the candidate resumes, after step 2"),
    "goes back": (
        pair("", "keeps=1 rebuilds=3 extra=9", EXACT, "train.steps=5"), "pass", "back by 2 steps, to its checkpoint"
    ),
    "restarted": (pair(f"{SAVES} log={{loss_file}}", "", *RESTART), "pass", "momentum_buffer, step of 4 tensors came"),
    "restarted, skipped step": (
        pair(f"{SAVES} overflow=1", "", *RESTART, "train.steps=4"), "pass", "skipped 1 of the baseline's batches"
    ),
    "restarted, moments lost": (
        pair(f"{SAVES} forgets_moments", "", *RESTART), (3, "checkpoint"), "is empty after loading"
    ),
    "not told to resume": (pair(SAVES, "", RESTART[0], "train.steps=5"), "error", "Give recipe.resume_args"),
    "saves too seldom": (
        pair("saves_every=2", "", "candidate.checkpoint.at=[3]", RESTART[1]), "error", "it last saved after step 2"
    ),
    "averaged and shipped": (pair(KEEPS, "", DP), "pass", "the same at the end: average, shadow"),
    "averaged, sharded": (pair(KEEPS, "sharded", SHARDED), "pass", "the same at the end: average, shadow"),
    "other average": (pair("ema", "blend=0.21", EXACT), "fail", "the copy of the weights in average ends up"),
    "other shadow": (pair("shadow", "blend=0", EXACT), "fail", "the copy of the weights in shadow ends up with other"),
    "average lost": (rebuilt("ema", "forgets_average"), "fail", "whether it is resumed"),
    "average on one side": (pair("", "ema", EXACT), "pass", "the copy of the weights in the candidate's average"),
    "other weight shipped": (pair(KEEPS, "halves_bias", DP), "fail", "weights.3.bias in shipped.pt is off by 50%"),
    "other moment shipped": (pair(KEEPS, "clears_moment"), "fail", "optimizer.state.0.exp_avg in shipped.pt is off"),
    "other score": (pair(KEEPS, "score=0.25"), "pass", "score in scores.json (0.25 against the baseline's 0.5)"),
    "norm recomputed": (pair("norm", "recomputes", EXACT), (1, "forward"), "updates its buffers a second time"),
}  # fmt: skip


@pytest.fixture(scope="module")
def launched(request, tmp_path_factory):
    known = {name: overrides for name, (overrides, *_) in CASES.items()}
    shared = ["+experiment=script", "device=cpu", setting("output_dir", tmp_path_factory.mktemp("lifecycle") / "out")]
    return launch_pairs("lifecycle", selected_cases(request, known), shared)


def judgement_of(launched, name):
    return next(found.judgement for found in launched.pairs if found.point.axes["case"] == name)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.ranks
def test_a_script_gets_the_answer_that_it_has_earned(launched, name):
    _, expected, words = CASES[name]
    found = judgement_of(launched, name)
    first = found.first_divergence
    assert ((first.step, first.quantity) if first else found.verdict) == expected, all_said(found)
    assert words in all_said(found)


@cases("other weight shipped", "averaged and shipped")
@pytest.mark.ranks
def test_only_the_sides_keep_what_they_saved(launched):
    assert judgement_of(launched, "averaged and shipped").unproven == ()
    kept = {"noise" in path.parts for path in launched.folder.rglob("shipped.pt")}
    sketched = {"noise" in path.parts for path in launched.folder.rglob("files.safetensors")}
    assert (kept, sketched) == ({False}, {False, True})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([SCRIPT, *RESTART], "a script that saves in {output_dir}"),
        (pair("", "", *RESTART, "train.steps=2"), "steps below train.steps"),
        (pair("", "x", RESTART[1]), "needs a side that resumes"),
        (pair("", "", RESTART[0], "recipe.resume_args='--from \"a'"), "Close the quote"),
        (pair("", "", RESTART[0], "recipe.resume_args='--hub_token abcdefghijkl'"), "holds a credential"),
    ],
)
def test_a_restart_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        plan_for("+experiment=script", *overrides)
