"""The engine by itself, and the commands that read what it stored."""

import shutil
import subprocess
import sys

import pytest

from orchestrator import fingerprint
from orchestrator.cli import main
from orchestrator.engine.evaluate import evaluate
from orchestrator.record import files
from tests.support import ROOT, request_for


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/launch.zip", tmp_path / "launch")
    return tmp_path / "launch"


@pytest.mark.ranks
def test_evaluate_prints_nothing_and_calls_share_their_runs(tmp_path, capfd):
    import torch

    threads = torch.get_num_threads()
    shared = "recipe=loop", "model=mlp", "train.steps=2", "device=cpu", "checks.level=exact"
    first, second = request_for(*shared, "candidate.train.lr=0.5,0.25").points
    one, both = evaluate([first], tmp_path / "one"), evaluate([first, second], tmp_path / "both")
    assert [pair.judgement.verdict for pair in (*one.pairs, *both.pairs)] == ["fail"] * 3
    assert [both.outcomes[pair.point.candidate.folder].cached for pair in both.pairs] == [True, False]
    assert (tuple(capfd.readouterr()), torch.get_num_threads()) == (("", ""), threads)


@pytest.mark.ranks
def test_importing_the_checks_leaves_torchs_threads_alone():
    script = (
        "import torch; torch.set_num_threads(3); import orchestrator.engine.judging; print(torch.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["3"]


@pytest.mark.parametrize(
    "text",
    [
        '{"verd',
        "",
        "[]",
        '{"verdict": "pass"}',
        '{"verdict": "pass", "pairs": []}',
        '{"verdict": "pass", "pairs": [1]}',
    ],
)
def test_status_names_a_damaged_result_and_the_mend(stored, capsys, text):
    (stored / "result.json").write_text(text)
    assert main(["status", str(stored)]) == 2
    said = capsys.readouterr().err
    assert "result.json is damaged" in said and "collect" in said and "Traceback" not in said


def test_collect_replaces_a_damaged_result(stored):
    (stored / "result.json").write_text('{"verd')
    assert [main([name, str(stored)]) for name in ("collect", "status")] == [1, 1]


def test_status_hashes_no_file_and_names_a_damaged_manifest(stored, capsys, monkeypatch):
    (stored / "result.json").unlink()
    (stored / "runs/baseline/run.json").write_text("[]")
    monkeypatch.setattr(files, "file_digest", lambda path: pytest.fail(f"{path} was hashed"))
    assert main(["status", str(stored)]) == 4
    shown = capsys.readouterr().out
    assert "done" in shown and "run.json is damaged" in shown


def test_a_tree_too_large_to_read_has_one_identity_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_MOST_READ", 2)
    for number in range(5):
        (tmp_path / f"m{number}.py").write_text("")
    before = fingerprint.tree_identity(tmp_path)
    assert fingerprint.tree_identity(tmp_path) == before
    (tmp_path / "m4.py").write_text("edited = True")
    assert fingerprint.tree_identity(tmp_path) != before
