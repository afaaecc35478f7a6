"""A verdict reaches whoever asked for it, whatever happens to the reports, and is never another launch's."""

import errno
import json
import os
import resource
import subprocess

import pytest

import orchestrator
from orchestrator.cli import main
from orchestrator.record import files
from tests.support import command, setting


@pytest.fixture
def logs(tmp_path):
    """Two loss logs that differ."""
    for name, losses in (("a", "[2.5, 2.25]"), ("b", "[2.5, 3.25]")):
        (tmp_path / name).write_text(losses)
    return str(tmp_path / "a"), str(tmp_path / "b")


def written(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith(".twinrun"))


@pytest.mark.parametrize("code", [0, 1, 3])
def test_the_api_never_returns_a_result_that_its_launch_did_not_reach(tmp_path, monkeypatch, code):
    (tmp_path / "result.json").write_text(json.dumps({"verdict": "pass", "pairs": []}))
    (tmp_path / "sitecustomize.py").write_text(f"import os\nos._exit({code})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="left no result"):
        orchestrator.run("+experiment=cp_equivalence", output_dir=tmp_path)


def test_the_api_refuses_a_verdict_that_the_exit_code_contradicts(tmp_path, monkeypatch):
    passes_and_fails = """import os, sys\nos.write(int(sys.orig_argv[5]), b'{"verdict": "pass"}')\nos._exit(1)"""
    (tmp_path / "sitecustomize.py").write_text(passes_and_fails)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="ended with code 1"):
        orchestrator.run("+experiment=cp_equivalence", output_dir=tmp_path)


def test_the_api_returns_what_result_json_holds(tmp_path, logs):
    report = orchestrator.compare(*logs, "checks.loss.rtol=1e-3", output_dir=tmp_path / "Zoë")
    assert (report.verdict, report.result) == ("fail", json.loads((tmp_path / "Zoë/result.json").read_text()))


def test_a_page_that_does_not_fit_costs_neither_the_verdict_nor_the_result(tmp_path, logs):
    done = subprocess.run(
        command(tmp_path / "out", "compare", *logs),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**13, 2**13)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # or Python would leave its files cut short
        capture_output=True,
        text=True,
    )
    assert (done.returncode, written(tmp_path / "out")) == (1, ["junit.xml", "result.json", "summary.md"])
    assert "report.html could not be written" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("FAIL") and done.stdout.endswith("summary.md\n")


@pytest.mark.parametrize(
    ("broken", "missing"),
    [
        ("junit.to_junit", {"junit.xml"}),
        ("markdown.to_markdown", {"summary.md"}),
        ("page.to_html", {"report.html"}),
        ("words.explanation", {"junit.xml", "summary.md", "report.html"}),
        ("document._pair", {"junit.xml", "summary.md", "report.html", "result.json"}),
    ],
)
def test_a_report_that_raises_costs_only_itself(tmp_path, logs, monkeypatch, capsys, broken, missing):
    monkeypatch.setattr(f"orchestrator.report.{broken}", lambda *_: 1 / 0)
    assert main(["compare", *logs, setting("output_dir", tmp_path / "out")]) == 1
    shown = capsys.readouterr().out
    assert set(written(tmp_path / "out")) == {"junit.xml", "summary.md", "report.html", "result.json"} - missing
    assert "could not be written (ZeroDivisionError" in shown and "FAIL a against b: " in shown


@pytest.mark.parametrize(("room", "kept"), [(0, []), (1, ["result.json"])])
def test_the_last_room_on_a_disk_goes_to_the_result_which_still_appears_last(
    tmp_path, logs, monkeypatch, capsys, room, kept
):
    write, asked = files.write_bytes, []

    def write_while_there_is_room(path, content):
        assert not (tmp_path / "out/result.json").exists()
        if path.name != files.OUTPUT_MARKER:
            asked.append(path)
        if len(asked) > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(files, "write_bytes", write_while_there_is_room)
    assert main(["compare", *logs, setting("output_dir", tmp_path / "out")]) == 1
    shown = capsys.readouterr().out
    assert (written(tmp_path / "out"), shown.count("No space left on device")) == (kept, 4 - room)
    assert shown.splitlines()[-1].startswith("FAIL")
