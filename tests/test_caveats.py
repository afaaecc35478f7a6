"""What a pass does not show is said in every report, however its reason is shortened."""

import json
import shutil

import pytest

from orchestrator import Report
from orchestrator.checks.verdict import Judgement, Sensitivity
from orchestrator.cli import main
from orchestrator.config.schema import LauncherConfig
from orchestrator.engine.result import Given, PairResult, Result
from orchestrator.plan.spec import Plan
from orchestrator.report.console import make_console
from orchestrator.report.junit import to_junit
from orchestrator.report.markdown import to_markdown
from orchestrator.report.publish import publish
from orchestrator.report.terminal import show_result
from tests.support import ROOT

SHARP = Sensitivity(1e-5, 1e-6, 1e-6, 1e-4, (), "errors would have been caught", weak=False)
KEYS = tuple(f"env.SWITCH{number}" for number in range(70))  # longer than a line that a summary would cut
IGNORED = Judgement(
    "pass",
    f"The runs agree. Unproven: {', '.join(KEYS)}. The two runs are equal in every bit. Not checked: outputs.",
    sensitivity=SHARP,
    unproven=KEYS,
    not_checked=("outputs",),
    bit_identical=True,
)
PLAIN = Judgement("pass", "The runs agree.", sensitivity=SHARP)
FAILED = Judgement("fail", "The runs differ.")


@pytest.mark.parametrize("others", [[], [PLAIN] * 200, [FAILED]], ids=["alone", "last of many", "beside a failure"])
def test_every_report_says_what_a_pass_does_not_show(tmp_path, capsys, others):
    pairs = [
        PairResult(Given(f"pair {number}", {"dir": "a"}, {"dir": "b"}, "twinrun"), judgement)
        for number, judgement in enumerate([*others, IGNORED])
    ]
    plan = Plan(name="mine", program=("twinrun",), launcher=LauncherConfig(), points=(), runs=())
    publish(result := Result(plan=plan, folder=tmp_path, pairs=pairs, outcomes={}, seconds=1.0))
    show_result(make_console(), result)
    texts = {name: (tmp_path / name).read_text() for name in ("junit.xml", "summary.md", "report.html")}
    texts["terminal"] = capsys.readouterr().out
    texts["api"] = str(Report(tmp_path, json.loads((tmp_path / "result.json").read_text())))
    for name, text in texts.items():
        assert all(words in text for words in (KEYS[-1], "equal in every bit", "checked: outputs")), name


def test_status_says_it_too_and_a_result_without_these_fields_is_still_shown(tmp_path, capsys):
    shutil.unpack_archive(ROOT / "tests/stored/launch.zip", tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert "unproven" not in result["pairs"][0]
    for text in (to_markdown(result), to_junit(result).decode(), str(Report(tmp_path, result))):
        assert result["pairs"][1]["name"] in text
    result["pairs"][0] |= {"reason": IGNORED.reason, "unproven": KEYS, "bit_identical": True}
    (tmp_path / "result.json").write_text(json.dumps(result))
    assert (main(["status", str(tmp_path)]), IGNORED.reason in capsys.readouterr().out) == (1, True)
