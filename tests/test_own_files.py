"""twinrun deletes only what it made, and a command that is refused changes nothing."""

import os

import pytest

import orchestrator
from orchestrator.cli import main
from orchestrator.errors import UsageError
from orchestrator.history.night_store import Series
from orchestrator.record import files
from orchestrator.store import output
from orchestrator.store.cache import Cache
from tests.support import contents, setting

CP = "+experiment=cp_equivalence"


def put(folder, *names):
    for name in names:
        files.write_bytes(folder / name, b"the user's own")
    return [folder / name for name in names]


def test_a_launch_replaces_a_plan_and_nothing_that_was_put_beside_it(tmp_path):
    assert main(["plan", CP, "launcher=slurm", setting("output_dir", tmp_path)]) == 0
    planned = [*tmp_path.glob("runs/*/spec.json"), *tmp_path.glob("slurm/*")]
    own = put(tmp_path, "slurm/mine.sbatch", "slurm/logs/mine.log", "runs/mine/command.sh", "runs/mine/events.log")
    with output.claim(tmp_path, "a launch", ["runs/baseline"]):
        assert [path.exists() for path in own] == [True] * 4
        assert len(planned) > 2 and not any(path.exists() for path in planned)


@pytest.mark.parametrize("name", ["runs/baseline/output/model.pt", "runs/baseline.fp32/logs/a.log", "summary.md"])
def test_a_launch_that_would_replace_a_users_file_is_refused_and_changes_nothing(tmp_path, name):
    with output.claim(tmp_path, None):
        put(tmp_path, name)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="Choose another"), output.claim(tmp_path, "a launch", ["runs/baseline"]):
        pass
    assert contents(tmp_path) == before


def test_a_refusal_leaves_no_folder_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    for folder in ("empty", "new/deep"):
        with pytest.raises(UsageError), output.claim(tmp_path / folder, "a launch"):
            raise UsageError("refused")
    with pytest.raises(UsageError):
        orchestrator.run("+experiment=none_such")
    assert list(contents(tmp_path)) == ["empty"]


def test_an_estimate_replaces_only_an_estimate(tmp_path):
    arguments = ["estimate", CP, setting("output_dir", tmp_path)]
    assert [main(arguments), main(arguments)] == [0, 0]
    (own,) = put(tmp_path, "estimate.json")
    assert (main(arguments), own.read_text()) == (2, "the user's own")


def test_the_cache_trims_only_its_own_entries(tmp_path):
    own = put(tmp_path, f"verdicts/{'a' * 64}/ruling.txt", "verdicts/partial-notes/draft.txt")
    os.utime(own[1].parent, (0, 0))
    cache = Cache(tmp_path, max_bytes=0)
    (tmp_path / "runs-v1").mkdir()
    cache.remember("b" * 64, "a verdict")
    cache.trim()
    assert ([path.exists() for path in own], cache.recall("b" * 64)) == ([True, True], None)


def test_a_history_prunes_a_launch_but_not_the_notes_in_it(tmp_path):
    series = Series(tmp_path)
    plain, annotated, newest = (series.launches / f"2026-01-0{day}_00-00-00" for day in (1, 2, 3))
    for folder in (plain, annotated, newest):
        assert main(["plan", CP, setting("output_dir", folder)]) == 0
    put(annotated, "notes.md")
    series.prune(1, set())
    assert (plain.exists(), list(contents(annotated)), (newest / "runs").exists()) == (False, ["notes.md"], True)
