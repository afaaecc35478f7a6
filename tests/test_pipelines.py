"""Pipelines on real ranks: the loop recipe's, and those of scripts."""

import pytest

from benchmarks.pairs import launch_pairs
from orchestrator.config.overrides import format_value
from orchestrator.report.document import to_document
from orchestrator.report.page import to_html
from tests.selection import cases, selected_cases
from tests.support import SCRIPTS, check, setting

pytestmark = pytest.mark.ranks

PP = "candidate.parallelism.pp=2"
REPLICAS = "candidate.parallelism.dp_replicate=2"
RECIPE = ["+experiment=pp_equivalence", "train.steps=2", "train.seq_len=16"]
INTERLEAVED = "candidate.parallelism.pp_schedule=interleaved_1f1b"
SEQUENTIAL_NAMES = "{/0:embed,/1:layers.0,/2:layers.1,/3:layers.2,/4:layers.3,/5:layers.4,/6:head}"


def script(candidate="", *overrides, both="", layout=PP):
    arguments = f"recipe.args={format_value(both)}", f"candidate.recipe.args={format_value(f'{both} {candidate}')}"
    return ["+experiment=script", setting("recipe.path", SCRIPTS / "staged.py"), *arguments, layout, *overrides]


CORRECT = {
    "recipe": RECIPE,
    "recipe, 8 ranks": [*RECIPE, "candidate.parallelism.dp_shard=2", "candidate.parallelism.tp=2"],
    "recipe, resumed on more stages": [
        *RECIPE,
        *(INTERLEAVED, "candidate.checkpoint.at=[1]"),
        "candidate.checkpoint.saved_by={parallelism:{pp:2,pp_schedule:gpipe}}",
    ],
    "renumbered": script("gpipe evaluates"),
    "tied": script("interleaved", "train.clip_norm=0.1", both="tied"),
    "borrowed": script("borrowed zero_bubble"),
    "frozen": script(both="frozen"),
    "uncut": script("uncut"),
    "traced": script("traced"),
    "built apart": script("built_apart", "copy_weights=true"),
    "renamed": script("sequential", f"candidate.recipe.rename={SEQUENTIAL_NAMES}"),
}
# Overrides, where the fault first shows, and what the diagnosis says.
FAULTY = {
    "unscaled": (script("unscaled"), "gradient", "not divided by the 4 micro-batches"),
    "unsummed": (script("unsummed", both="tied"), "gradient", "embed.weight is tied across stages 0 and 1"),
    "scaled again": (script(both="twice"), "gradient", "each call also divides the gradients"),
    "own norm": (script("own_norm"), "clipping", "the norm must be taken over all stages"),
    "wrong layer": (script("wrong_layer"), "forward", "first appears in the output of layers.3.mlp.1"),
}
NO_VERDICT = {
    "undeclared": (script(layout=REPLICAS), "with parallelism.pp=2"),
    "by hand": (script("by_hand", layout=REPLICAS), "no tensor is held by every rank"),
    "no optimizer": (script("idle", both="frozen"), "give one to a frozen stage too"),
    "other schedule": (script("", "candidate.parallelism.pp_schedule=gpipe"), "be gpipe, but on rank 0 it was 1f1b"),
    "other names": (script("sequential"), f"candidate.recipe.rename={SEQUENTIAL_NAMES}"),
}


@pytest.fixture(scope="module")
def result(request, tmp_path_factory):
    overrides = CORRECT | {name: case[0] for name, case in (FAULTY | NO_VERDICT).items()}
    shared = ["device=cpu", setting("output_dir", tmp_path_factory.mktemp("pipelines"))]
    return launch_pairs("pipelines", selected_cases(request, overrides), shared)


def pair_of(result, name):
    return next(pair for pair in to_document(result)["pairs"] if pair["axes"]["case"] == name)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_pipeline_passes_with_every_check_made(result, name):
    pair = pair_of(result, name)
    assert pair["verdict"] == "pass", pair["reason"]
    assert {found["verdict"] for found in pair["checks"]} == {"pass"}
    assert set(pair["unproven"]) <= {"recipe.args"}
    assert pair["sensitivity"]["worst_tensor"] < 1e-3


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_caught_and_placed(result, name):
    pair, (_, quantity, words) = pair_of(result, name), FAULTY[name]
    assert pair["verdict"] == "fail", pair["reason"]
    assert (pair["first_divergence"]["step"], pair["first_divergence"]["quantity"]) == (1, quantity)
    assert words in " ".join(pair["diagnosis"])


@pytest.mark.parametrize("name", NO_VERDICT)
def test_what_cannot_be_compared_names_its_mend(result, name):
    pair = pair_of(result, name)
    assert pair["verdict"] == "error"
    assert NO_VERDICT[name][1] in pair["reason"]


@cases("recipe")
def test_the_proof_shows_what_each_stage_held_and_ran(result):
    feature = check(pair_of(result, "recipe"), "feature")
    assert "pp=2 (2 stages, 1f1b), 4 micro-batches a step" in feature["summary"]
    assert [(stage["ranks"], stage["holds"], stage["passes"]) for stage in feature["stages"]] == [
        ([0], "model.embed_tokens, model.layers.0-2", "F0 F1 B0 F2 B1 F3 B2 B3"),
        ([1], "model.embed_tokens, model.layers.3-4, model.norm", "F0 B0 F1 B1 F2 B2 F3 B3"),
    ]
    assert "model.layers.3-4" in to_html(result, to_document(result))


@cases("recipe, resumed on more stages")
def test_a_checkpoint_comes_back_under_another_number_of_stages(result):
    pair = pair_of(result, "recipe, resumed on more stages")
    assert "came back bit for bit" in check(pair, "checkpoint")["summary"]
    before, after = check(pair, "feature")["summary"].split("; then ")
    assert "2 stages, gpipe" in before and "4 stages, interleaved_1f1b" in after
