"""python -m benchmarks.start_up: how often a launch pays for a script's set-up, and for its imports."""

import tempfile
from pathlib import Path

from benchmarks.sweep import twinrun
from orchestrator.config.overrides import format_override

SET_UP = 30  # seconds
_EXAMPLE = Path("examples/distributed_loop.py")
_ON_TWO_RANKS = "+experiment=script", "candidate.parallelism.dp_replicate=2"


def _set_ups(work: Path) -> float:
    """How many times its set-up a passing pair takes, with one run at a time."""
    script = work / "slow.py"
    script.write_text(f"import time\ntime.sleep({SET_UP})\n{_EXAMPLE.read_text()}")
    pair = *_ON_TWO_RANKS, format_override("recipe.path", str(script)), "launcher.cores=1"
    return twinrun(work, "set-up", *pair)[0] / SET_UP


def _ten_values(work: Path, key: str, values: list[str]) -> float:
    pair = *_ON_TWO_RANKS, format_override("recipe.path", str(_EXAMPLE))
    return twinrun(work, key, "-m", *pair, f"{key}={','.join(values)}")[0]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        set_ups = _set_ups(work)
        arguments = _ten_values(work, "recipe.args", [f"'--steps {steps}'" for steps in range(2, 12)])
        variables = _ten_values(work, "env.MY_SETTING", [str(value) for value in range(10)])
    print("| launch | cost |\n|---|---|")
    print(f"| a passing fp32 pair of a script with a set-up of {SET_UP} s | {set_ups:.2f} set-ups |")
    print(
        f"| ten values of one variable | {variables / arguments:.2f} times ten of `recipe.args` ({arguments:.1f} s) |"
    )


if __name__ == "__main__":
    main()
