"""Tiny models of transformers' architectures, a model's own code, and the suite that crosses them with features."""

import contextlib
import json
import shutil
import sys

import pytest
from transformers import AutoConfig

from benchmarks.pairs import launch_pairs
from orchestrator.config.catalog import Catalog
from orchestrator.config.overrides import parse_overrides
from orchestrator.config.suite import build_suite
from orchestrator.errors import UsageError
from orchestrator.report.causes import causes
from orchestrator.report.document import to_document
from orchestrator.report.page import to_html
from tests.support import ROOT, SCRIPTS, plan_for, setting

sys.path.insert(0, str(ROOT / "recipes"))
import tiny_model

OWN = [setting("model.path", SCRIPTS / "own_model"), "model.trust_remote_code=true"]
MIXING = [*OWN, "model.overrides.mixes_rows=true"]
SAMPLE = {
    "gemma3_text": ["model.type=gemma3_text", "case=fsdp2"],
    "gpt_oss": ["model.type=gpt_oss", "case=accumulation"],
    "git": ["model.type=git", "case=accumulation"],
    "windows": ["model.type=gemma3_text", "case=cp"],
    "no checkpointing": ["model.type=ctrl", "case=checkpointing"],
    "latent attention": ["model.type=minicpm3", "case=cp"],
    "reversible": ["model.type=reformer", "case=accumulation"],
    "converted weights": ["model.type=gpt_neox", "case=resuming"],
    "own": [*OWN, "case=fsdp2"],
    "mixing, sharded": [*MIXING, "case=fsdp2"],
    "mixing, accumulated": [*MIXING, "case=accumulation"],
}
NOT_PASSING = {
    **dict.fromkeys(("git", "windows", "no checkpointing"), "skipped"),
    **dict.fromkeys(("converted weights", "mixing, sharded", "mixing, accumulated"), "fail"),
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    shared = ["+experiment=architectures", "device=cpu", setting("output_dir", tmp_path_factory.mktemp("sample"))]
    return launch_pairs("sample", SAMPLE, shared)


@pytest.mark.ranks
def test_a_sample_gets_its_verdicts_and_failures_are_grouped(result):
    document = to_document(result)
    reasons = {pair["name"]: pair["reason"] for pair in document["pairs"]}
    verdicts = {pair["name"]: pair["verdict"] for pair in document["pairs"]}
    assert verdicts == dict.fromkeys(SAMPLE, "pass") | NOT_PASSING, reasons
    assert "needs full causal attention" in reasons["windows"]
    assert "does not support it for ctrl" in reasons["no checkpointing"]
    failed, resumed, skipped, *_ = document["causes"]
    assert "does not convert them back" in resumed["cause"]
    assert (failed["cause"], failed["pairs"]) == ("first differs at step 1, in forward", list(SAMPLE)[-2:])
    assert "no tiny model of it trains on text" in skipped["cause"]
    assert failed["cause"] in to_html(result, document).partition("<h2>Causes</h2>")[2]
    assert not (SCRIPTS / "own_model" / "__pycache__").exists()


@pytest.mark.parametrize(
    ("model_type", "kept"),
    [
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"], "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 16, "num_key_value_heads": 2, "num_attention_heads": 4}),
        ("deepseek_v3", {"n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 1}),
        ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"], "num_experts": 4}),
        ("gpt2", {"n_layer": 2, "resid_pdrop": 0.0, "tie_word_embeddings": True}),
    ],
)
def test_a_tiny_model_keeps_what_is_special(model_type, kept):
    config = AutoConfig.for_model(**tiny_model.describe(model_type)["config"])
    assert {name: getattr(config, name) for name in kept} == kept


def suite_points(*overrides):
    return build_suite(parse_overrides(["+suite=architectures", *overrides], multirun=True), Catalog()).points


def test_the_suite_crosses_the_architectures_or_one_model_with_seven_features():
    types = {point.axes["model.type"] for point in suite_points("case=dp")}
    assert len(types) > 150 and {"llama", "mamba2", "gpt2"} <= types
    assert [point.candidate.model.type for point in suite_points("model.type=*mamba", "case=dp")] == [
        "falcon_mamba",
        "mamba",
    ]
    assert [point.candidate.model.type for point in suite_points(*OWN)] == [None] * 7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.type=gema3_text"], "Did you mean gemma3_text"),
        (["model.type=t5"], "no causal architecture"),
        (["model.type=zz*"], "matches no causal architecture"),
        (["model.type=llama", *OWN], "each name a model"),
        (["model.type=llama", "model.config.hidden_size=8"], "Use model.overrides"),
    ],
)
def test_a_wrong_type_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        plan_for("+experiment=fsdp_equivalence", *overrides)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("absent.Model", "there is no absent.py"),
        ("gated_model.Absent", "defines no class Absent"),
        ("someone/else--gated_model.GatedForCausalLM", "in the model's own folder"),
    ],
)
def test_code_that_is_not_there_is_refused(tmp_path, reference, message):
    folder = shutil.copytree(SCRIPTS / "own_model", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"]["AutoModelForCausalLM"] = reference
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=message):
        plan_for("+experiment=fsdp_equivalence", setting("model.path", folder), "model.trust_remote_code=true")


@pytest.mark.parametrize(
    ("header", "refused"),
    [
        ("class GatedForCausalLM(PreTrainedModel):", True),
        ("class Base(transformers.PreTrainedModel): ...\nclass GatedForCausalLM(Base, GenerationMixin):", True),
        ("class GatedForCausalLM(PreTrainedModel):\n    supports_gradient_checkpointing = True", False),
        ("class Base(LlamaPreTrainedModel): ...\nclass GatedForCausalLM(Base):", False),
    ],
)
def test_checkpointing_is_refused_only_for_own_code_that_cannot_have_it(tmp_path, header, refused):
    folder = shutil.copytree(SCRIPTS / "own_model", tmp_path / "model")
    code = folder / "gated_model.py"
    code.write_text(code.read_text().replace("class GatedForCausalLM(PreTrainedModel):", header))
    overrides = [setting("model.path", folder), "model.trust_remote_code=true"]
    with pytest.raises(UsageError, match="does not support it for gated") if refused else contextlib.nullcontext():
        plan_for(*overrides, "candidate.train.activation_checkpointing=true")


def test_errors_that_differ_only_in_names_and_sizes_have_one_cause():
    def crashed(model, reason):
        sides = {"baseline": None, "candidate": None, "first_divergence": None}
        return {"name": model, "verdict": "error", "reason": reason, "axes": {"model.type": model}, **sides}

    pairs = [
        crashed("opt", "opt has no shard of model.layers.0.fc1 with 64 rows"),
        crashed("phi", "phi ran out of memory"),
        crashed("mpt", "mpt has no shard of transformer.blocks.1.ffn with 128 rows"),
    ]
    assert [group["pairs"] for group in causes(pairs)] == [["opt", "mpt"], ["phi"]]


def test_a_doubled_loss_is_another_cause_than_one_that_is_slightly_off():
    def failed(name, finding):
        return {
            "name": name,
            "verdict": "fail",
            "first_divergence": {"step": 1, "quantity": "loss"},
            "diagnosis": [finding],
        }

    pairs = [
        failed("bart", "the loss is 9.6 against the baseline's 4.8, about 2 times too large"),
        failed("moe", "the loss is 4.9 against the baseline's 4.8"),
        failed("marian", "the loss is 8.2 against the baseline's 4.1, about 2 times too large"),
    ]
    assert [(group["cause"], group["pairs"]) for group in causes(pairs)] == [
        ("first differs at step 1, in loss; about 2 times too large", ["bart", "marian"]),
        ("first differs at step 1, in loss", ["moe"]),
    ]
