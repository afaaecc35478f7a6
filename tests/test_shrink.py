"""`shrink`: the search, on real plans whose verdicts are made up, and one real bug down to its repro.py."""

import ast
import json
import shlex
import sys

import pytest

from orchestrator.checks.finding import Divergence
from orchestrator.checks.verdict import Judgement
from orchestrator.cli import main
from orchestrator.commands.shrink import repro
from orchestrator.commands.shrink.search import NotShrunk, Search
from orchestrator.commands.shrink.settings import Settings
from orchestrator.commands.shrink.trials import Failure, Trial
from orchestrator.config.composer import HydraComposer
from orchestrator.errors import UsageError
from tests.support import ROOT, Launch, plan_for, setting, stored_fields

COMPOSER = HydraComposer()
GRADIENT, LOSS = Divergence(1, "gradient"), Divergence(1, "loss")
CP, ACCUMULATED = "candidate.parallelism.cp=2", "candidate.train.grad_accum=2"
QUERY = "model.layers.0.self_attn.q_proj.weight"
SCRIPT = "+experiment=script", setting("recipe.path", ROOT / "examples" / "trainer_script.py")


def settings_of(*overrides):
    return Settings.of(COMPOSER.point(overrides), COMPOSER)


def failure_of(*overrides, first=GRADIENT):
    return Failure(first, plan_for(*overrides).pairs[0])


class PretendedTrials:
    """`bug` takes the candidate's side, and gives the first difference or None."""

    def __init__(self, bug):
        self.bug = bug

    def one(self, settings):
        try:
            (pair,) = plan_for(*settings.overrides(COMPOSER)).pairs
        except UsageError as refusal:
            return Trial(settings, Judgement("skipped", str(refusal)))
        if first := self.bug(pair.candidate.spec.side):
            return Trial(settings, Judgement("fail", "", first_divergence=first), Failure(first, pair))
        return Trial(settings, Judgement("pass", ""))

    def run(self, pairs):
        return [self.one(settings) for settings in pairs]


def shrunk(bug, *overrides):
    trials, settings = PretendedTrials(bug), settings_of(*overrides)
    return Search(trials, trials.one(settings).failure, say=lambda _: None).shrink(settings)


def needed(found):
    return {key for keys in found.needed for key in keys}


def test_only_the_settings_that_cause_a_failure_are_left():
    def bug(side):
        return GRADIENT if side.parallelism.cp > 1 and side.data.padding == "left" else None

    needless = "model=tiny_qwen3", "train.precision=bf16", "candidate.parallelism.dp_shard=2", "train.seq_len=256"
    found = shrunk(bug, "+experiment=cp_equivalence", "candidate.parallelism.cp=4", "data.padding=left", *needless)
    spec = found.failure.pair.candidate.spec
    assert needed(found) == {"parallelism.cp", "data.padding"}
    assert (spec.world_size, spec.side.train.steps, spec.side.train.global_batch) == (2, 1, 1)
    assert (spec.model.config["num_hidden_layers"], spec.side.train.seq_len) == (1, 16)


def test_a_size_that_the_failure_needs_is_kept():
    def bug(side):
        return GRADIENT if side.train.seq_len > 40 and side.train.grad_accum > 1 else None

    train = shrunk(bug, ACCUMULATED, "train.seq_len=256").failure.pair.candidate.spec.side.train
    assert (train.seq_len, train.steps, train.global_batch) == (64, 1, 2)


def test_one_failure_is_not_traded_for_another():
    def two_bugs(side):
        return LOSS if side.data.packing else GRADIENT

    found = shrunk(two_bugs, ACCUMULATED, "data.packing=true")
    assert (found.failure.first, "data.packing" in needed(found)) == (LOSS, True)


def test_accumulation_goes_where_it_only_shows_a_fault_earlier():
    forward = Divergence(1, "forward")
    accumulated = failure_of(CP, "train.grad_accum=2", first=forward)
    assert failure_of(CP).is_same_as(accumulated)
    assert not failure_of(CP).is_same_as(failure_of(CP, first=forward))


def test_of_two_settings_that_each_suffice_the_one_with_more_ranks_goes():
    def bug(side):
        return GRADIENT if side.train.grad_accum > 1 or side.parallelism.dp_shard > 1 else None

    assert needed(shrunk(bug, ACCUMULATED, "candidate.parallelism.dp_shard=2")) == {"train.grad_accum"}


def test_a_late_restart_is_brought_forward():
    def bug(side):
        return Divergence(side.checkpoint.at[0] + 1, "checkpoint") if side.checkpoint.at else None

    side = shrunk(bug, "candidate.checkpoint.at=[7]").failure.pair.candidate.spec.side
    assert (side.checkpoint.at, side.train.steps) == ([1], 2)


def test_a_script_keeps_its_own_arguments():
    def bug(side):
        return GRADIENT if side.parallelism.dp_replicate > 1 else None

    found = shrunk(bug, *SCRIPT, "recipe.args='--batch {micro_batch}'", "candidate.parallelism.dp_replicate=4")
    spec = found.failure.pair.candidate.spec
    assert (spec.world_size, spec.steps, spec.side.recipe.args[0]) == (2, 1, "--batch")
    assert repro.obstacle(found.failure) == "the failure needs your own script"


def test_a_pair_that_no_longer_fails_is_not_shrunk():
    with pytest.raises(NotShrunk, match="no longer fails"):
        Search(PretendedTrials(lambda side: None), failure_of(CP), say=lambda _: None).shrink(settings_of(CP))


@pytest.mark.parametrize(
    "overrides",
    [
        ("+experiment=activation_checkpointing_dropout",),
        ("+experiment=ep_equivalence", "train.args.weight_decay=0.1"),
        ("+experiment=checkpoint_reshard", "case=fsdp1_to_fsdp2_tp"),
        ("+experiment=fp8_equivalence",),
        ("model=mlp", "recipe=loop", ACCUMULATED),
    ],
)
def test_a_pairs_settings_give_the_same_pair_without_its_experiment(overrides):
    asked, again = COMPOSER.point(overrides), COMPOSER.point(settings_of(*overrides).overrides(COMPOSER))
    assert (again.baseline, again.candidate) == (asked.baseline, asked.candidate)
    assert again.config.checks == asked.config.checks


@pytest.mark.parametrize(
    "overrides",
    [
        (CP, "data.packing=true"),
        ("candidate.parallelism.zero=3", "candidate.parallelism.dp_shard=2"),
        ("candidate.parallelism.tp=2", "train.args.run_name='a \"quoted\" name'"),
        ("parallelism.dp_shard=2", "fsdp.version=1", "candidate.checkpoint.at=[1]"),
    ],
)
def test_a_repro_needs_only_public_libraries(overrides):
    text = repro.script(failure_of(*overrides))
    nodes = list(ast.walk(ast.parse(text)))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    libraries = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    assert libraries <= {"torch", "transformers", "accelerate", "deepspeed"}
    assert str(ROOT) not in text


def test_a_repros_only_row_has_padding_and_reaches_every_shard_of_cp():
    script = {"__name__": "repro"}
    exec(repro.script(failure_of(CP, "train.steps=1", "train.global_batch=1", "train.seq_len=16")), script)
    (row,) = script["make_rows"]()
    assert all(shard.any() for shard in row["attention_mask"].chunk(4))
    assert not row["attention_mask"].all()


@pytest.mark.ranks
def test_the_repro_of_a_correct_pair_under_tp_runs_and_exits_0(tmp_path):
    failure = failure_of("candidate.parallelism.tp=2", "train.steps=1", "device=cpu")
    (script := tmp_path / repro.NAME).write_text(repro.script(failure, watched=QUERY))
    tried = repro.attempt(script, failure.pair.baseline.spec, timeout=600)
    assert (tried.code, tried.output.count(": same")) == (0, 3), tried.output


@pytest.mark.parametrize(
    ("overrides", "quantity", "watched"),
    [
        (("candidate.parallelism.tp=2",), "gradient", QUERY),
        (("candidate.parallelism.dp_shard=2",), "clipping", QUERY),
        (("candidate.parallelism.dp_shard=2", "candidate.fsdp.version=1"), "gradient", None),
        (("candidate.parallelism.tp=2",), "weights", None),
    ],
)
def test_a_repro_watches_one_gradient_only_where_it_can_read_it(overrides, quantity, watched):
    assert repro.tensor_to_watch(failure_of(*overrides, first=Divergence(1, quantity, QUERY))) == watched


def test_private_data_stays_out_of_a_repro(tmp_path):
    (tmp_path / "private.txt").write_text("A line of private text.\n" * 200)
    assert "your own data" in repro.obstacle(failure_of(CP, setting("data.path", tmp_path / "private.txt")))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["shrink"], "takes a folder first"),
        (["shrink", "nowhere"], "nowhere"),
        (["shrink", ".", "train.steps=1"], "takes the pair as it was launched"),
        (["--pair", "name"], "--pair is for `shrink`"),
    ],
)
def test_a_mistake_is_named(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.ranks
def test_a_real_bug_is_shrunk_to_a_script_that_shows_it(tmp_path, capsys):
    """The router's loss is counted once for each micro-batch."""
    causes = ["model=tiny_moe", "model.overrides.output_router_logits=true", ACCUMULATED]
    launched, small = tmp_path / "launched", tmp_path / "small"
    assert main([*causes, "train.warmup=1", "train.steps=2", "device=cpu", setting("output_dir", launched)]) == 1
    assert main(["shrink", str(launched), "--pair", "another"]) == 2
    assert main(["shrink", str(launched), setting("output_dir", small)]) == 0, capsys.readouterr()
    found = json.loads((small / "shrink.json").read_text())
    assert stored_fields("shrink.json") <= found.keys()
    assert {line for one in found["needed"] for line in one["overrides"]} == set(causes)
    assert found["first_divergence"]["quantity"] == Launch(1, "", launched).pair["first_divergence"]["quantity"]
    assert plan_for(*shlex.split(found["command"])[1:]).pairs[0].candidate.spec.steps == 1
    issue, script = ((small / "repro" / name).read_text() for name in ("issue.md", "repro.py"))
    assert "DIFFERENT" in issue
    assert "transformers" in issue
    assert str(tmp_path) not in issue + script
    assert main(["shrink", str(launched), setting("output_dir", small)]) == 2
