"""Nothing that a script starts outlives its run, whatever it does to get away."""

import fcntl
import subprocess
import sys

import pytest

from orchestrator.launchers.reaper import under_subreaper
from tests.support import SCRIPTS, command, may_write, setting, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")


def lives(path):
    with path.open() as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_a_subreaper_kills_what_its_command_left_and_keeps_the_exit_code(tmp_path):
    escape = ["sh", "-c", "env -i setsid sh -c '(sleep 300 &) ; sleep 300 &'; exit 7"]
    with (tmp_path / "lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert subprocess.call(under_subreaper(escape), pass_fds=[held.fileno()]) == 7
    assert not lives(tmp_path / "lock")


@pytest.mark.ranks
@pytest.mark.parametrize("start", ["warm", "cold"])
def test_a_stray_ends_with_its_own_run_or_with_a_killed_launcher(tmp_path, start):
    arguments = ["+experiment=script", setting("recipe.path", SCRIPTS / "strays.py"), "device=cpu", "cpu_bridge=false"]
    arguments += [setting("baseline.recipe.args", f"{tmp_path} ends")]
    arguments += [setting("candidate.recipe.args", f"{tmp_path} outlasts")]
    arguments += [may_write(tmp_path)]
    arguments += ["checks.probe=false", "checks.require=[loss]", f"launcher.start={start}", "launcher.cores=4"]
    with subprocess.Popen(command(tmp_path / "out", *arguments)) as launcher:
        try:
            wait_until(lambda: (tmp_path / "outlasted").exists() or launcher.poll() is not None, 300)
            assert lives(tmp_path / "stray-outlasts") and not lives(tmp_path / "stray-ends")
        finally:
            launcher.kill()
    wait_until(lambda: not lives(tmp_path / "stray-outlasts"), 60)
