"""What a release stored must open in every later one, so the files in stored/ are never made again."""

import shutil

from orchestrator.cli import main
from tests.support import ROOT, Launch, check, setting, twinrun

STORED = ROOT / "tests" / "stored"


def findings(pair):
    return pair["verdict"], pair["first_divergence"], {found["name"]: found["verdict"] for found in pair["checks"]}


def test_a_launch_of_format_1_is_shown_and_judged_again(tmp_path, capsys):
    """Both its candidates stop and resume. The first passes, and the second fails."""
    shutil.unpack_archive(STORED / "launch.zip", folder := tmp_path / "launch")
    launch = Launch(1, "", folder)
    before = launch.result["pairs"]
    assert [pair["verdict"] for pair in before] == ["pass", "fail"]
    assert (main(["status", str(folder)]), before[1]["name"] in capsys.readouterr().out) == (1, True)

    (folder / "result.json").unlink()
    assert main(["collect", str(folder)]) == 1
    for then, now in zip(before, launch.result["pairs"], strict=True):
        assert then.keys() <= now.keys()
        assert findings(now) == findings(then)

    sides = [str(folder / before[1][side]["dir"]) for side in ("baseline", "candidate")]
    assert findings(twinrun(tmp_path / "compared", "compare", *sides).pair) == findings(before[1])


def test_a_golden_and_a_history_of_format_1_still_judge(tmp_path):
    """The golden is of examples/distributed_loop.py, and may well be from other hardware."""
    stored = shutil.copytree(STORED, tmp_path / "stored")
    pair = "+experiment=script", setting("recipe.path", ROOT / "examples" / "distributed_loop.py")
    pair += "candidate.parallelism.dp_replicate=2", setting("golden.dir", stored), setting("history_dir", stored)
    launch = twinrun(tmp_path / "out", *pair, "history.name=series", "history.max_memory_growth=1", "device=cpu")
    assert (check(launch.pair, "golden")["verdict"], launch.result["history"]["unreadable"]) == ("pass", [])
    assert (launch.code, launch.pair["history"]["change"]) == (1, "new failure")
    assert "peak memory is" in launch.pair["reason"]  # the stored night claims to have needed one byte
