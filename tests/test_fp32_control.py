"""The control that makes a script compute in fp32. It changes a whole process, so its cases run in one of their own."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, SCRIPTS

pytestmark = pytest.mark.ranks


def test_every_way_to_ask_for_low_precision_gives_fp32_and_stored_bytes_still_load(tmp_path):
    command = [sys.executable, SCRIPTS / "low_precision.py", tmp_path]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert outcome["differs_without"] and "from_pretrained" in outcome["problems"]
    problems = [problem for problem in outcome["problems"].values() if problem]
    assert not problems, "\n".join(problems)
