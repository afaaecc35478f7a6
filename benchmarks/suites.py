"""python -m benchmarks.suites [SUITE ...]: the suites here, and `smoke` on the tests' cluster, which needs root."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from orchestrator.record import files
from orchestrator.report.words import tally
from orchestrator.store import output
from tests.cluster import running_cluster
from tests.support import command, setting

_ON_SLURM = "launcher=slurm", "launcher.ranks_per_node=2", "launcher.poll=2"


def _row(title: str, arguments: Sequence[str], prefix: Sequence[str] = (), env: Mapping[str, str] = {}) -> str:
    folder, began = output.new_folder(output.OUTPUTS / "suites").resolve(), time.monotonic()
    own_history = setting("history_dir", folder / "history")
    subprocess.run([*prefix, *command(folder, *arguments, own_history)], env={**os.environ, **env}, check=False)
    seconds, result = time.monotonic() - began, json.loads((folder / output.RESULT).read_text())
    runs = len(list(folder.rglob(files.MANIFEST)))
    return f"| {title} | {result['verdict']}: {tally(result)} | {runs} | {seconds:.0f} s |"


def main() -> None:
    rows = [_row(f"`{name}`", [f"+suite={name}"]) for name in sys.argv[1:] or ("smoke", "nightly")]
    with running_cluster(accounting=True) as cluster:
        for pack in ("launcher.pack=false", "launcher.pack=true"):
            arguments = "+suite=smoke", *_ON_SLURM, pack
            rows.append(_row(f"`smoke` on SLURM, `{pack}`", arguments, cluster.prefix, cluster.env))
    print("", "| suite | verdict | runs | time |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
