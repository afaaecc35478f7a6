"""A stored file that is cut short, empty or of the wrong shape gets a message, and nothing is lost."""

import json
import shutil
import zipfile

import pytest

from orchestrator.cli import main
from orchestrator.errors import UsageError
from orchestrator.history.golden_file import read_goldens
from orchestrator.history.night_store import Series
from orchestrator.record.run import Run, seal
from orchestrator.store import output
from orchestrator.store.cache import Cache
from tests.support import ROOT, setting

STORED = ROOT / "tests" / "stored"
damaged = pytest.mark.parametrize("content", [b"", b'{"form', b"\xff\xfe\xfd", b"[]", b"null", b'"text"', b"{}"])


@damaged
def test_a_night_starts_although_the_note_of_the_last_one_is_damaged(tmp_path, capsys, content):
    (tmp_path / "current.json").write_bytes(content)
    with Series(tmp_path).alone(lambda _: True) as announce:
        announce(tmp_path / "tonight")
    assert "current.json is damaged" in capsys.readouterr().err
    assert json.loads((tmp_path / "current.json").read_text())["folder"] == str(tmp_path / "tonight")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"started": "2026', '"started": "last year, 2026'),
        ('+00:00"', '"'),
        ('"state": "pass"', '"state": "green"'),
        ('"pairs": {', '"pairs": 3, "other": {'),
    ],
)
def test_a_night_with_an_impossible_value_is_named_and_left_alone(tmp_path, old, new):
    (night,) = (shutil.copytree(STORED / "series", tmp_path / "series") / "nights").iterdir()
    night.write_text(night.read_text().replace(old, new))
    series = Series(tmp_path / "series")
    assert (series.nights(), series.unreadable, new in night.read_text()) == ([], [night.name], True)


@damaged
def test_a_folder_whose_marker_is_damaged_keeps_its_results(tmp_path, content):
    (tmp_path / ".twinrun.json").write_bytes(content)
    (tmp_path / "result.json").write_text("precious")
    with pytest.raises(UsageError, match=r"\.twinrun\.json is damaged"), output.claim(tmp_path, "a launch"):
        pass
    assert (tmp_path / "result.json").read_text() == "precious"


@pytest.mark.parametrize(
    "header",
    [[], {}, {"format_version": "1"}, {"config": [], "facts": {}}, {"config": {}, "facts": [1]}, {"config": None}],
)
def test_a_golden_of_the_wrong_shape_is_named(tmp_path, header):
    with zipfile.ZipFile(tmp_path / "mine.golden", "w") as archive:
        archive.writestr("golden.json", json.dumps({"format_version": 1} | header if header else header))
    with pytest.raises(UsageError, match=r"mine\.golden is damaged"):
        read_goldens(tmp_path)


@damaged
@pytest.mark.parametrize("name", ["run.json", "losses.json", "opened.json"])
def test_a_damaged_entry_of_the_cache_is_named_and_dropped(tmp_path, capsys, name, content):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/opened.json").write_text('{"looks": []}')
    seal(run := Run(folder=tmp_path / "run", key="a" * 64, losses=[1.0], cacheable=True))
    cache = Cache(tmp_path / "cache", max_bytes=2**20)
    cache.keep(run)
    (entry,) = (tmp_path / "cache/runs-v1").iterdir()
    (entry / name).write_bytes(content)
    assert (cache.restore(run.key, tmp_path / "restored"), entry.exists()) == (None, False)
    assert f"{entry} is damaged" in capsys.readouterr().err


@pytest.fixture
def sides(tmp_path):
    """The two run folders of a stored pair that passes."""
    shutil.unpack_archive(STORED / "launch.zip", tmp_path / "launch")
    pair = json.loads((tmp_path / "launch/result.json").read_text())["pairs"][0]
    return [tmp_path / "launch" / pair[side]["dir"] for side in ("baseline", "candidate")]


def assert_explained(sides, tmp_path, capsys):
    code = main(["compare", *map(str, sides), setting("output_dir", tmp_path / "out")])
    said = "".join(capsys.readouterr())
    assert (code, "Traceback" in said, str(sides[1]) in said) == (2, False, True), said


@damaged
@pytest.mark.parametrize("name", ["spec.json", "run.json"])
def test_compare_names_a_damaged_run_folder(sides, tmp_path, capsys, name, content):
    (sides[1] / name).write_bytes(content)
    assert_explained(sides, tmp_path, capsys)


@pytest.mark.parametrize("change", [{"side": []}, {"side": {}}, {"model": None}, {"world_size": "two"}])
def test_compare_names_a_spec_with_a_part_of_the_wrong_shape(sides, tmp_path, capsys, change):
    spec = sides[1] / "spec.json"
    spec.write_text(json.dumps(json.loads(spec.read_text()) | change))
    assert_explained(sides, tmp_path, capsys)
