"""Training that is started as a module or a command, or that starts ranks of its own."""

import os
import sys

import pytest

from benchmarks.pairs import launch_pairs
from orchestrator.errors import UsageError
from tests.selection import selected_cases
from tests.support import ROOT, SCRIPTS, plan_for, setting
from tests.test_scripts import all_said

PACKAGE = SCRIPTS / "started"
MODULE = "recipe.module=tests.scripts.started"
DP = "candidate.parallelism.dp_replicate=2"


def against_module(*overrides):
    return [f"baseline.{MODULE}", *overrides]


def spawns(arguments, *overrides):
    path = setting("candidate.recipe.path", PACKAGE / "spawns.py")
    return against_module(path, setting("candidate.recipe.args", arguments), *overrides)


def command(words, *overrides):
    return against_module(setting("candidate.recipe.command", words), *overrides)


# Overrides, the verdict, and what the report must say.
CASES = {
    "module": ([MODULE, DP], "pass", "2 gloo ranks, replicate=2"),
    "spawned": (spawns("2 spawn"), "pass", "2 gloo ranks, replicate=2"),
    "forked, with data workers": (spawns("{world_size} fork workers", DP), "pass", "2 gloo ranks, replicate=2"),
    "forked, planted": (spawns("2 fork unscaled"), "fail", "every gradient is 2.000 times"),
    "forked, stopped": (spawns("2 fork", "train.steps=2"), "pass", "stopped after 2 steps"),
    "forked, crashes": (spawns("2 fork crashes"), "error", "rank 1 raised OverflowError: the last rank gave up"),
    "too few ranks": (spawns("1 fork", DP), "error", "rank 1"),
    "too many ranks": (spawns("4 fork", DP), "error", "the world size was to be 2, but the script started 4 ranks"),
    "torchrun in a wrapper": (command(f"bash {PACKAGE / 'wrapper.sh'} {{world_size}}", DP), "pass", "2 gloo ranks"),
    "console script": (command("train-started", DP), "pass", "2 gloo ranks, replicate=2"),
    "console script, spawns": (command("train-spawns {world_size} fork", DP), "pass", "2 gloo ranks, replicate=2"),
    "console script, crashes": (command("train-started crashes", DP), "error", "OverflowError: the last rank gave up"),
    "console script, idle": (command("train-nothing"), "error", "no process of it was seen to take an optimizer step"),
    "trains nothing": (command("true"), "error", "no process of it was seen to take an optimizer step"),
    "command fails": (command("sh -c 'echo no such dataset; exit 4'"), "error", "no such dataset"),
}


CONSOLE_SCRIPTS = {
    "train-started": "import started.__main__",
    "train-spawns": (PACKAGE / "spawns.py").read_text(),
    "train-nothing": "sys.exit(0)",
}


def install_console_scripts(folder):
    start = f"#!{sys.executable}\nimport sys\nsys.path += {[str(SCRIPTS), str(PACKAGE)]}\n"
    for name, source in CONSOLE_SCRIPTS.items():
        (folder / name).write_text(start + source)
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def pairs(request, tmp_path_factory):
    known = {name: overrides for name, (overrides, *_) in CASES.items()}
    shared = ["+experiment=script", "device=cpu", setting("output_dir", tmp_path_factory.mktemp("starts"))]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setenv("PATH", str(install_console_scripts(tmp_path_factory.mktemp("bin"))), prepend=os.pathsep)
        launched = launch_pairs("starts", selected_cases(request, known), shared)
    return {pair.point.axes["case"]: pair.judgement for pair in launched.pairs}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.ranks
def test_training_is_followed_however_it_starts(pairs, name):
    _, verdict, words = CASES[name]
    assert (pairs[name].verdict, words in all_said(pairs[name])) == (verdict, True), all_said(pairs[name])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([], "recipe.path=train.py, or recipe.module or recipe.command"),
        ([MODULE, "recipe.command=true"], "two ways to start a script"),
        (["recipe.module=pkg/train.py"], "is not a dotted name"),
        (["recipe.module=no_such.module"], "there is no such module"),
        (["recipe.command='true && true'"], "is not given to a shell"),
        (["recipe.command='SEED=1 true'"], "Variables go under env"),
        ([setting("recipe.command", PACKAGE / "wrapper.sh")], "Put python or bash before it"),
        (["recipe.command='true {worldsize}'"], "world_size"),
    ],
)
def test_a_start_that_cannot_work_is_refused_with_its_cause(overrides, words):
    with pytest.raises(UsageError, match=words):
        plan_for("+experiment=script", DP, *overrides)


def test_a_credential_in_a_command_stays_out_of_the_spec():
    plan = plan_for("+experiment=script", DP, "recipe.command='true --hub_token s3cr3t-value-1234'")
    stored = str([run.spec.settings for run in plan.runs])
    assert "--hub_token" in stored and "s3cr3t" not in stored
