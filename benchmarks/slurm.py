"""python -m benchmarks.slurm [RUNS]: many trivial runs through the tests' own cluster. Needs root and SLURM."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster import running_cluster
from tests.support import SCRIPTS, command, setting


def main() -> None:
    runs = int(sys.argv[1]) if sys.argv[1:] else 200
    sweep = ["-m", f"candidate.env.NUMBER=range({runs - 1})", setting("recipe.path", SCRIPTS / "trivial.py")]
    sweep += ["train.steps=1", "checks.level=exact", "cpu_bridge=false", "launcher=slurm", "launcher.cpus_per_rank=2"]
    sweep += ["checks.allow_same_code=true"]
    with running_cluster(accounting=True, max_array=40) as cluster, tempfile.TemporaryDirectory() as name:
        out, began = Path(name), time.monotonic()
        subprocess.run([*cluster.prefix, *command(out, *sweep)], env=os.environ | cluster.env, check=False)
        passed = sum(pair["verdict"] == "pass" for pair in json.loads((out / "result.json").read_text())["pairs"])
        calls = json.loads((out / "slurm/ledger.json").read_text())["calls"]
        print(f"{passed} of {runs - 1} pairs passed, from {runs} runs, in {time.monotonic() - began:.0f} s")
        print(f"Calls to the scheduler: {calls}; jobs left: {len(cluster.jobs())}")


if __name__ == "__main__":
    main()
