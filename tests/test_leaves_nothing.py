"""Scripts that save where they like, on real ranks. The user's files stay, and the runs' own are compared."""

import contextlib
import stat

import numpy as np
import pytest

from benchmarks.pairs import launch_pairs
from orchestrator.config.overrides import format_value
from orchestrator.record import files
from tests.selection import cases, selected_cases
from tests.support import ROOT, SCRIPTS, contents, setting

pytestmark = pytest.mark.ranks

DP = "candidate.parallelism.dp_replicate=2"
PRIVATE = "a private line"
SAVES_PRETRAINED = """
    trainer = Trainer(model=build_model(False), args=arguments, train_dataset=counting_rows(16))
    trainer.train()
    trainer.save_model("checkpoints")
    trainer.accelerator.wait_for_everyone()
    again = type(trainer.model).from_pretrained("checkpoints")
    assert again.lm_head.weight.equal(trainer.model.lm_head.weight)
"""
WRAPPER = """#!/bin/sh
set -e
rm -rf checkpoints
mkdir -p checkpoints logs
python "$@" > "logs/rank$RANK.txt"
[ "$RANK" != 0 ] || cp checkpoints/model.safetensors final.safetensors
"""


def saving(words, *overrides):
    return [setting("recipe.path", SCRIPTS / "saves_anywhere.py"), f"recipe.args={format_value(words)}", DP, *overrides]


# Overrides, the verdict, and what the check of saved files must say.
CASES = {
    "every way": (saving("torch safetensors numpy in_place stamped database distributed file_store"), "pass", "agree"),
    "torch": (saving("torch stale"), "fail", "in ./checkpoints/model.pt is off"),
    "safetensors": (saving("safetensors stale"), "fail", "in ./checkpoints/model.safetensors is off"),
    "numpy": (saving("numpy stale"), "fail", "in ./checkpoints/last.npy is off"),
    "distributed": (saving("distributed stale"), "fail", "in ./sharded/ is off"),
    "in place": (saving("in_place stale"), "fail", "in ./table.npy is off"),
    "a name with the time": (saving("stamped stale"), "fail", "in ./logs/TIME/model.pt is off"),
    "restart": (saving("every_step", "candidate.checkpoint.at=[2]", "recipe.resume_args=--resume"), "pass", "agree"),
    "noise": (saving("torch in_place", "checks.noise.always=true", "checks.noise.runs=1"), "pass", "agree"),
    "wrapper": (
        ["recipe.command='sh wrapper.sh'", setting("recipe.args", f"{SCRIPTS / 'saves_anywhere.py'} safetensors"), DP],
        "pass",
        "8 tensors agree",  # half of them in the copy that the shell made
    ),
    "trainer": (["recipe.path=trainer.py", "recipe.args='--batch {micro_batch}'", DP], "pass", "./checkpoints/model"),
}


@pytest.fixture(scope="module")
def launched(request, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    texts = {"checkpoints/model.pt": "weeks of training", "checkpoints/old.pt": PRIVATE, "train.log": "earlier\n"}
    source = (ROOT / "examples" / "trainer_script.py").read_text().replace("output_dir=options.out,", "")
    last = next(line for line in source.splitlines() if line.endswith(".train()"))
    trainer = source.replace(last, SAVES_PRETRAINED).replace('save_strategy="no"', "save_steps=2")
    for name, text in (texts | {"wrapper.sh": WRAPPER, "trainer.py": trainer}).items():
        files.write_bytes(project / name, text.encode())
    np.save(project / "table.npy", np.zeros((1, 16), np.float32))
    before, out = contents(project), tmp_path_factory.mktemp("out")
    known = {name: overrides for name, (overrides, *_) in CASES.items()}
    with contextlib.chdir(project):
        shared = ["+experiment=script", "device=cpu", setting("output_dir", out)]
        result = launch_pairs("anywhere", selected_cases(request, known), shared)
    return result, before, contents(project)


@pytest.mark.parametrize("name", CASES)
def test_what_a_script_saves_anywhere_is_compared_and_changes_no_file(launched, name):
    result, before, after = launched
    _, verdict, words = CASES[name]
    (judgement,) = (pair.judgement for pair in result.pairs if pair.point.axes["case"] == name)
    said = [check.summary for check in judgement.checks if check.name == "saved_files"]
    assert (judgement.verdict, any(words in line for line in said)) == (verdict, True), (judgement.reason, said)
    assert after == before


@cases("every way", "restart", "noise")
def test_copies_of_the_users_files_are_private_and_do_not_outlast_the_launch(launched):
    folder = launched[0].folder
    layers = list(folder.rglob(files.WRITTEN))
    assert {stat.S_IMODE(layer.stat().st_mode) for layer in layers} == {0o700}
    left = {path.name for layer in layers for path in layer.glob("files/**/*")}
    assert ("model.pt" in left, left & {"train.log", "table.npy", "old.pt"}) == (True, set())
    assert not (folder / files.KEPT).exists()
