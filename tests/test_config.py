import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.overrides import format_value, parse_overrides
from orchestrator.errors import UsageError
from tests.support import request_for

MINE = "# @package _global_\ndescription: Größe\ntrain:\n  lr: 1e-5\ncandidate:\n  parallelism:\n    tp: 2\n"


def point(*overrides, **options):
    (found,) = request_for(*overrides, **options).points
    return found


@pytest.fixture
def experiment(tmp_path):
    def write(content, name="mine.yaml"):
        (tmp_path / "experiment").mkdir(exist_ok=True)
        (tmp_path / "experiment" / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write


def test_a_sides_key_wins_over_the_top_level_one():
    found = point("+experiment=cp_equivalence", "candidate.train.lr=0.5", "train.lr=0.25", "parallelism.cp=4")
    assert (found.baseline.train.lr, found.candidate.train.lr) == (0.25, 0.5)
    assert (found.baseline.parallelism.cp, found.candidate.parallelism.cp) == (4, 2)


def test_a_side_can_choose_a_preset_and_set_variables():
    found = point("candidate.model.overrides.n_layer=1", "candidate.model=tiny_gpt2", "candidate.env.FOO=1")
    assert found.candidate.model.config["model_type"] == "gpt2"
    assert "hidden_size" not in found.candidate.model.config
    assert found.candidate.model.overrides == {"n_layer": 1}
    assert (found.baseline.env, found.candidate.env) == ({}, {"FOO": "1"})


def test_the_command_line_wins_over_an_experiments_preset():
    assert point("+experiment=ep_equivalence").baseline.model.config["model_type"] == "qwen3_moe"
    assert point("+experiment=ep_equivalence", "model=tiny_llama").baseline.model.config["model_type"] == "llama"


def test_interpolation_sees_overrides_and_deletion_restores_the_default():
    found = point(
        "+experiment=cp_equivalence", "train.steps=4", "train.warmup=${train.steps}", "~candidate.parallelism"
    )
    assert (found.baseline.train.warmup, found.candidate.parallelism.cp) == (4, 1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+experiment=cp_equivalance", "Did you mean cp_equivalence"),
        ("model=tiny_lama", "Did you mean tiny_llama"),
        ("candidate.model=tiny_mo", "Did you mean tiny_moe"),
        ("candidate.parallelism.cpp=2", "Did you mean candidate.parallelism.cp"),
        ("+candidate.parallelism.cpp=2", "Did you mean candidate.parallelism.cp"),
        ("++trian.lr=1", "Did you mean train.lr"),
        ("steps=3", "Did you mean train.steps"),
        ("candidate={parallelism:{cpp:2}}", "Did you mean candidate.parallelism.cp"),
        ("candidate.device=cpu", "one setting for both sides"),
        ("candidate.parallelism.cp=0", "candidate.parallelism.cp=0: .* greater than or equal to 1"),
        ("train.steps=-1", "train.steps=-1"),
        ("train.steps=true", "should be a number"),
        ("train.steps=2.5", "train.steps=2.5"),
        ("train.lr=nan", "train.lr=nan"),
        ("checks.loss.rtol=inf", "finite"),
        ("train.precision=fp64", "'fp32', 'bf16' or 'fp16'"),
        ("checks.require=[gradient]", "checks.require"),
        ("train=3", "section"),
        ("train.lr=${nowhere}", "nowhere"),
        ("train.lr=(", "Cannot read the override"),
        ("hydra.run.dir=x", "output_dir"),
        ("launcher.start=warm,cold", "cannot be swept"),
        ("train.seed=range(10001)", "10,001 pairs, over the limit of 10,000"),
        ("train.seed=range(1000000000)", "a range must hold"),
    ],
)
def test_bad_input_names_the_key_and_the_mend(override, message):
    with pytest.raises(UsageError, match=message):
        request_for(override)


def test_several_values_need_multirun():
    with pytest.raises(UsageError, match="Add -m"):
        parse_overrides(["train.seed=1,2"], multirun=False)


def test_a_key_on_the_command_line_replaces_its_axis_in_a_grid():
    whole = request_for("+experiment=parallelism_grid").points
    pinned = request_for("+experiment=parallelism_grid", "candidate.parallelism.tp=1", "train.seed=range(3)").points
    assert len(pinned) == len(whole) // 2 * 3
    assert {found.candidate.parallelism.tp for found in pinned} == {1}


def test_each_point_knows_the_command_that_runs_it_alone():
    for found in request_for("+experiment=parallelism_grid,ep_equivalence,checkpoint_reshard", "train.seed=1,2").points[
        ::5
    ]:
        assert point(*found.overrides).candidate == found.candidate


@pytest.mark.parametrize(
    "content",
    [
        MINE,
        codecs.BOM_UTF8 + MINE.encode(),
        MINE.replace("\n", "\r\n"),
        MINE.encode("utf-16"),
        MINE.partition("\n")[2],
        f"---\n{MINE}\n\nchecks:\n",
    ],
    ids=["clean", "bom", "crlf", "utf16", "no package line", "empty section"],
)
def test_an_experiment_means_the_same_however_it_was_saved(experiment, content):
    found = point("+experiment=mine", config_dir=experiment(content))
    assert (found.candidate.parallelism.tp, found.baseline.train.lr, found.config.description) == (2, 1e-5, "Größe")


def test_an_experiment_can_build_on_a_built_in_one(experiment):
    folder = experiment("defaults:\n  - cp_equivalence\n  - _self_\nmodel: tiny_qwen3\n", "mine.yml")
    found = point("+experiment=mine", config_dir=folder)
    assert (found.candidate.parallelism.cp, found.baseline.model.config["model_type"]) == (2, "qwen3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n\tlr: 1\n", "mine.yaml is not a valid YAML config"),
        ("train: {lr: 1}\ntrain: {lr: 2}\n", "duplicate key"),
        ("- a\n", "not a list"),
        ("trian:\n  lr: 1\n", "Did you mean train"),
        ("train.lr: 1\n", "nested"),
        ("grid:\n  train.lr: 1\n", "should be a list"),
        ("grid:\n  train.lrr: [1]\n", "Did you mean train.lr"),
        ("description: é".encode("latin-1"), "Save it as UTF-8"),
    ],
)
def test_a_bad_experiment_file_is_explained(experiment, content, message):
    with pytest.raises(UsageError, match=message):
        request_for("+experiment=mine", config_dir=experiment(content))


def test_an_experiment_with_a_built_in_name_does_not_lose_in_silence(experiment):
    with pytest.raises(UsageError, match="name of a built-in experiment"):
        request_for("+experiment=cp_equivalence", config_dir=experiment(MINE, "cp_equivalence.yaml"))


@given(
    st.text(st.sampled_from("ab1 '\"\\,=[]:.%é-/"), max_size=8)
    | st.integers()
    | st.booleans()
    | st.lists(st.integers())
)
def test_a_formatted_value_reads_back(value):
    assert parse_overrides([f"key={format_value(value)}"], multirun=False)[0].values == (value,)


@pytest.mark.parametrize(
    ("line", "key", "values"),
    [
        ("output_dir=out/Zoë", "output_dir", ("out/Zoë",)),
        ("data.path=/数据/Zoe\u0308\u2019s 1.txt", "data.path", ("/数据/Zoe\u0308\u2019s 1.txt",)),
        ("recipe.args=[--name,é1,1é,'ß, ø']", "recipe.args", (["--name", "é1", "1é", "ß, ø"],)),
        ("description=été,hiver,Ωmega", "description", ("été", "hiver", "Ωmega")),
        ("recipe.rename={tête:kopf,fuß:pied}", "recipe.rename", ({"tête": "kopf", "fuß": "pied"},)),
        ("+env.ÉTÉ=oui", "env.ÉTÉ", ("oui",)),
    ],
)
def test_letters_beyond_ascii_need_no_quotes(line, key, values):
    (override,) = parse_overrides([line], multirun=True)
    assert (override.key, override.values) == (key, values)


def test_an_accented_experiment_runs_and_its_command_reads_back(experiment):
    folder = experiment(MINE, "größe.yaml")
    found = point("+experiment=größe", "env.LIEU=Besançon", "recipe.rename={tête:kopf}", config_dir=folder)
    assert (found.candidate.parallelism.tp, found.candidate.env) == (2, {"LIEU": "Besançon"})
    assert point(*found.overrides, config_dir=folder).candidate == found.candidate


def test_pasted_curly_quotes_are_not_taken_for_a_value():
    with pytest.raises(UsageError, match="Cannot read the override"):
        request_for("output_dir=\u201cout\u201d")


def test_a_time_limit_stays_a_clock_time_and_other_text_is_left_alone(experiment):
    text = 'description: "start time: 2:00"\nlauncher:\n  "time":   2:00:00\n  timeout: 1:00:00\n'
    config = point("+experiment=mine", config_dir=experiment(text)).config
    assert (config.description, config.launcher.time, config.launcher.timeout) == ("start time: 2:00", "2:00:00", 3600)


@pytest.mark.parametrize("content", [b"a\0b\0", b"\0a\0b", b"a\0\0\0", b"train:\0"])
def test_a_file_with_nul_bytes_is_not_text(experiment, content):
    with pytest.raises(UsageError, match="not a text file"):
        request_for("+experiment=mine", config_dir=experiment(content))


def test_a_case_may_have_dotted_keys(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "cases:\n  moe:\n    model.overrides.num_hidden_layers: 1\n    model: tiny_moe\n"
        "    candidate.parallelism.cp: 2\n    candidate: {train.grad_accum: 2}\n"
    )
    (point,) = request_for("+experiment=mine", config_dir=tmp_path).points
    keys = "model=tiny_moe +model.overrides.num_hidden_layers=1 candidate.parallelism.cp=2 candidate.train.grad_accum=2"
    assert point.candidate == request_for(*keys.split()).points[0].candidate
