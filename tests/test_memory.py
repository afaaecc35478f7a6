import dataclasses
import json
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.memory.real import measure_small
from orchestrator.cli import main
from orchestrator.errors import UsageError
from orchestrator.memory.families import FAMILIES, read_shape
from orchestrator.memory.footprint import estimate_run, host_memory, rank_memory
from orchestrator.memory.megatron import Megatron, estimate_megatron
from orchestrator.plan.gpus import Gpu
from orchestrator.plan.inputs.architecture import find_architecture
from orchestrator.plan.inputs.interpreter import Interpreter, inspect_interpreter
from orchestrator.plan.machine import Machine
from orchestrator.plan.spec import Refused
from tests.support import LAUNCH, plan_for, setting

INTERPRETER = inspect_interpreter(None, ())
DEFAULTS = {family: find_architecture(INTERPRETER, family).defaults for family in FAMILIES}
SIZES = st.integers(1, 40)
MAY_HAVE = {
    "tie_word_embeddings": st.booleans(),
    "attention_bias": st.booleans(),
    "mlp_bias": st.booleans(),
    "vocab_size": st.integers(3, 500),
    "intermediate_size": SIZES,
    "moe_intermediate_size": SIZES,
}
OWN = {
    "mixtral": {"num_local_experts": st.integers(2, 9)},
    "qwen3_moe": {
        "num_experts": st.integers(8, 12),
        "decoder_sparse_step": st.integers(1, 3),
        "mlp_only_layers": st.lists(st.integers(0, 4), max_size=2),
    },
    "deepseek_v3": {
        "q_lora_rank": st.none() | SIZES,
        "kv_lora_rank": SIZES,
        "qk_nope_head_dim": SIZES,
        "qk_rope_head_dim": SIZES.map(lambda size: 2 * size),
        "v_head_dim": SIZES,
        "n_routed_experts": st.sampled_from([8, 16]),
        "n_shared_experts": st.integers(0, 2),
        "first_k_dense_replace": st.integers(0, 5),
    },
}


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(st.data())
def test_parameter_counts_are_those_of_transformers(family, data):
    groups, shared, head = (data.draw(st.integers(1, 4)) for _ in range(3))
    optional = MAY_HAVE | OWN.get(family, {"head_dim": SIZES.map(lambda size: 2 * size)})
    config = data.draw(st.fixed_dictionaries({"num_hidden_layers": st.integers(1, 4)}, optional=optional))
    config |= {"num_attention_heads": groups * shared, "num_key_value_heads": groups}
    config["hidden_size"] = 2 * head * groups * shared
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **config))
    counted = read_shape(config | {"model_type": family}, DEFAULTS[family]).parameters
    assert counted == sum(parameter.numel() for parameter in model.parameters())


@pytest.fixture
def estimate(tmp_path, capsys):
    def run(*overrides):
        code = main(["estimate", *overrides, setting("output_dir", tmp_path)])
        text = "".join(capsys.readouterr())
        return (json.loads((tmp_path / "estimate.json").read_text()) if code == 0 else code), text

    return run


@pytest.mark.parametrize(
    ("preset", "total", "active"),
    [
        ("llama3_8b", 8_030_261_248, 8_030_261_248),
        ("mixtral_8x7b", 46_702_792_704, 12_879_925_248),
        ("qwen3_30b_a3b", 30_532_122_624, 3_353_032_704),
        ("deepseek_v3", 671_026_404_352, 37_552_282_624),
    ],
)
def test_presets_have_their_published_counts(estimate, preset, total, active):
    assert estimate(f"model={preset}")[0]["parameters"] == {"total": total, "active": active}


def test_a_config_file_alone_is_enough_and_torch_is_not_imported(tmp_path):
    config = {"model_type": "mistral", "num_hidden_layers": 2, "transformers_version": "4.40.0"}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    arguments = "estimate", setting("model.path", tmp_path / "config.json"), "estimate.modules=true"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *LAUNCH[1:], *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, "698,372,096 parameters" in done.stdout, "attention" in done.stdout) == (0, True, True)
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"torch", "transformers"}


@pytest.mark.ranks
def test_the_estimate_is_near_what_real_runs_measure(tmp_path):
    cases = [("narrow", "qwen3", 256, "bf16"), ("narrow", "llama", 512, "checkpointed"), ("wide", "llama", 32, "fsdp")]
    for name, (estimated, peak) in measure_small(cases, ["device=cpu", setting("output_dir", tmp_path)]).items():
        assert estimated == pytest.approx(peak, rel=0.03), name


# 8 layers of width 64, with 4 heads of 16 and 2 key/value heads, an MLP of 128 and 1,000 tokens; rows of 32 tokens.
SMALL = {"vocab_size": 1000, "hidden_size": 64, "num_hidden_layers": 8, "intermediate_size": 128}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
DENSE = read_shape(SMALL | {"model_type": "llama"}, {})
STREAM = 2 * 32 * 64  # one bf16 value for each token and channel
# Two norms keep an input and an output each; q, k and v are 2 streams, attention's output 1; the MLP keeps 3 x 2.
LAYER = (4 + 2 + 1 + 6) * STREAM + 4 * 32 * 4  # and a log-sum-exp in fp32 for each token and head
LAYER_PARAMETERS = 2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128 + 2 * 64
TABLE = 1024 * 64  # padded to a multiple of 128


def stages(shape=DENSE, **options):
    return [stage.at_peak for stage in estimate_megatron(shape, Megatron(**{"seq_len": 32} | options)).stages]


def test_megatron_holds_18_bytes_a_parameter_or_6_and_a_share_of_12():
    count = 8 * LAYER_PARAMETERS + 2 * TABLE + 64
    (whole,), (shared,) = stages(dp=4, distributed_optimizer=False), stages(dp=4, cp=2)
    assert [whole[kind] for kind in ("weights", "gradients", "optimizer")] == [2 * count, 4 * count, 12 * count]
    assert shared["optimizer"] == 12 * count // 8
    assert (whole["activations"], whole["logits"]) == (8 * LAYER + 2 * STREAM, 6 * 32 * 1024)


@pytest.mark.parametrize(
    ("options", "first_stage"),
    [
        ({}, 2 * 4 * LAYER),
        ({"micro_batches": 1}, 4 * LAYER),
        ({"tp": 2}, 2 * 4 * LAYER // 2),
        ({"tp": 2, "sequence_parallel": False}, 2 * 4 * (4 * STREAM + (LAYER - 4 * STREAM) // 2)),
        ({"fused_attention": False}, 2 * 4 * (13 * STREAM + 2 * 4 * 32 * 32)),
        ({"fused_attention": False, "recompute": "selective"}, 2 * 4 * 13 * STREAM + 2 * 4 * 32 * 32),
        (
            {"recompute": "selective", "recompute_modules": frozenset({"mlp", "layernorm"})},
            2 * 4 * (LAYER - 8 * STREAM) + 6 * STREAM,
        ),
        # Each pair of layers keeps its input. One pair at a time is computed again.
        ({"recompute": "uniform", "recompute_layers": 2}, 2 * 2 * STREAM + 2 * LAYER - STREAM),
        # Three layers keep their inputs, and the fourth everything.
        ({"recompute": "block", "recompute_layers": 3}, 2 * (3 * STREAM + LAYER)),
        ({"recompute": "block", "recompute_layers": 4}, 2 * 4 * STREAM + LAYER - STREAM),
        # (2 x 1 + 2 x 2 - 1) = 5 runs of 2 layers.
        ({"vpp": 2}, 5 * 2 * LAYER),
        ({"vpp": 2, "recompute": "block", "recompute_layers": 1}, 5 * (STREAM + LAYER)),
        ({"first_stage_layers": 3}, 2 * 3 * LAYER),
    ],
)
def test_megatrons_activations_on_the_first_of_two_stages(options, first_stage):
    assert stages(pp=2, **options)[0]["activations"] == first_stage


def test_later_stages_have_fewer_micro_batches_in_flight_and_a_tied_table_is_copied():
    plain, virtual = (estimate_megatron(DENSE, Megatron(seq_len=32, pp=4, vpp=vpp)).stages for vpp in (1, 2))
    assert [stage.micro_batches_in_flight for stage in plain] == [4, 3, 2, 1]
    assert [stage.micro_batches_in_flight for stage in virtual] == [5.5, 4.5, 3.5, 2.5]
    first, last = stages(dataclasses.replace(DENSE, tied=True), pp=2)
    assert (first["weights"], last["weights"]) == (2 * (4 * LAYER_PARAMETERS + TABLE), first["weights"] + 2 * 64)


def test_routed_experts_are_split_by_ep_and_shared_ones_are_not():
    config = SMALL | {
        "model_type": "deepseek_v3",
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_shared_experts": 1,
    }
    shape = read_shape(config | {"moe_intermediate_size": 32, "first_k_dense_replace": 1}, DEFAULTS["deepseek_v3"])
    (stage,) = estimate_megatron(shape, Megatron(seq_len=32, dp=8, tp=2, ep=4, etp=2)).stages
    modules, expert = {module.name: module for module in stage.modules}, 3 * 64 * 32
    assert (modules["mlp"].count, modules["experts"].count) == (1, 7)
    assert (modules["experts"].parameters, modules["shared_experts"].parameters) == (2 * expert // 2, expert // 2)
    # d is 8 x 2 / (4 x 2) = 2 for routed experts, and 8 for shared ones.
    assert (modules["experts"].optimizer, modules["shared_experts"].optimizer) == (12 * expert // 2, 12 * expert // 16)
    # 16 tokens send 32 rows. Both etp ranks get all 64 inputs, and each has half of the 3 x 32 inner values.
    assert modules["experts"].activations == 2 * (64 * 64 + 64 * 3 * 16 + 32 * 64)


@pytest.mark.parametrize("accounting", ["twinrun", "megatron"])
def test_activations_stay_level_when_cp_and_the_sequence_grow_together(estimate, accounting):
    shared = "model=llama3_8b", f"estimate.accounting={accounting}", "train.precision=bf16", "parallelism.dp_shard=8"
    found = [
        estimate(*shared, "model.attention=sdpa", f"parallelism.cp={cp}", f"train.seq_len={cp * 32768}")[0]["stages"][0]
        for cp in (2, 4, 8)
    ]
    assert len({stage["activations_bytes"] + stage["logits_bytes"] for stage in found}) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=tiny_gpt2", "'gpt2' is not covered"),
        ("train.compile=true", "train.compile is not covered"),
        ("parallelism.tp=3", "does not divide the model's 8 attention heads"),
        ("parallelism.cp=2 parallelism.tp=2 recipe=trainer", "cannot combine"),
        ("parallelism.dp_shard=3 train.global_batch=8", "does not divide into 3"),
        ("estimate.pp=2", "is for estimate.accounting=megatron"),
        ("estimate.devices=8", "estimate.device_gb"),
        ("estimate.devices=6 estimate.device_gb=80 parallelism.tp=3", "does not divide the model's 8 attention heads"),
        ("model=tiny_moe model.overrides.mlp_only_layers=3", "should be a list"),
        ("estimate.accounting=megatron model=deepseek_v3 estimate.pp=16", "cannot share the model's 61 layers"),
        ("estimate.accounting=megatron model=llama3_8b estimate.pp=4 estimate.vpp=3", "vpp=3 must divide"),
        ("estimate.accounting=megatron model=tiny_moe parallelism.ep=4", "ep x etp = 4 must divide"),
        ("estimate.accounting=megatron parallelism.fp8=true", "means nothing"),
        ("estimate.accounting=megatron estimate.recompute_layers=2", "needs estimate.recompute=block or uniform"),
    ],
)
def test_what_cannot_be_estimated_exits_2_and_names_the_rule(estimate, overrides, message):
    code, text = estimate(*overrides.split())
    assert (code, message in text) == (2, True), text


@pytest.mark.parametrize(("model", "devices"), [("mixtral_8x7b", 32), ("llama3_8b", 8)])
@pytest.mark.parametrize("accounting", ["twinrun", "megatron"])
def test_every_layout_that_a_search_lists_can_be_pasted_and_fits(estimate, accounting, model, devices):
    shared = f"model={model}", "train.seq_len=2048", "train.precision=bf16", f"estimate.accounting={accounting}"
    layouts = estimate(*shared, f"estimate.devices={devices}", "estimate.device_gb=48")[0]["layouts"]
    assert len(layouts) > 3
    for layout in layouts[:: -(len(layouts) // 4 + 1)]:
        alone = estimate(*shared, *layout["overrides"])[0]
        assert (alone["devices"], alone["peak_bytes"]) == (devices, layout["peak_bytes"])
        assert alone["peak_bytes"] + layout["headroom_bytes"] == 48 * 2**30 >= alone["peak_bytes"]
    none, text = estimate(*shared, "estimate.devices=2", "estimate.device_gb=8")
    assert (none["layouts"], "No layout fits" in text) == ([], True)


def test_a_pair_that_cannot_fit_is_refused_with_the_largest_that_can(monkeypatch):
    monkeypatch.setattr(Interpreter, "has_cuda", True)
    machine = Machine(cores=8, memory=2**40, gpus=tuple(Gpu(name, "a", 40 * 2**30) for name in "01"))
    shared = "+experiment=cp_equivalence", "model=llama3_8b"
    with pytest.raises(UsageError, match=r"on each device, which has 40\..*estimate\.refuse=false") as refusal:
        plan_for(*shared, machine=machine)
    advice = next(word.strip(".,") for word in str(refusal.value).split() if "num_hidden_layers" in word)
    fitting, too_large = plan_for(*shared, f"{advice},32", machine=machine).points
    assert 30 * 2**30 < rank_memory(fitting.baseline.spec) < 40 * 2**30
    assert (type(too_large), too_large.verdict) == (Refused, "error")
    with pytest.raises(UsageError, match="on each device"):  # which is not covered, but needs its weights
        plan_for(
            "candidate.train.compile=true",
            "baseline.train.compile=true",
            "candidate.env.A=1",
            shared[1],
            machine=machine,
        )
    assert plan_for(*shared, "estimate.refuse=false", machine=machine).pairs
    with pytest.raises(UsageError, match="which has 80"):
        plan_for(*shared, "launcher=slurm", "launcher.gpus_per_node=8", "estimate.device_gb=80")


def test_a_machine_is_packed_by_the_estimate():
    short, long = (
        pair.candidate.spec for pair in plan_for("+experiment=cp_equivalence", "train.seq_len=64,4096").pairs
    )
    assert host_memory(long) - host_memory(short) == 2 * (estimate_run(long).peak - estimate_run(short).peak) > 0
