"""A script's noise runs share one long set-up where that is safe, and are then the runs that they would have been."""

import subprocess
import sys

import pytest

from orchestrator.record import branches, files
from orchestrator.record.run import open_run
from tests.support import ROOT, may_write, setting, twinrun

# Its training goes on with what the set-up left: Python's generator, a place in a file, and two files that it wrote.
SCRIPT = """
import json, os, pathlib, random, sys, time, torch
from torch.nn.utils import get_total_norm

here, out, variant = pathlib.Path(__file__).parent, pathlib.Path(sys.argv[1]), sys.argv[2]
with open(here / "set-ups", "a") as notes:
    print(out.parent.name, file=notes)
if out.parent.name == "baseline":
    time.sleep(5)
if (offer := out.parent / "scratch/branches.json").exists():  # how long is long enough depends on the machine
    time.sleep(json.loads(offer.read_text())["least_set_up"])
random.seed(0)
torch.manual_seed(0)
data = open(here / "data", "rb", buffering=0)
(out / "scale").write_text("1")
(here / "shift").write_text("")
os.chdir(out)
if variant == "open-log":
    log = open("log", "w")
if variant == "seeds-at-fork":
    os.register_at_fork(after_in_child=lambda: torch.manual_seed(1))
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=float(os.environ.get("RATE", 0.1)))
for step in range(3):
    scale = int(pathlib.Path("scale").read_text()) + len((here / "shift").read_text())
    (here / "shift").write_text("+" * (step + 1))
    loss = (model(torch.randn(4, 8) * scale * random.random()) - data.read(1)[0]).square().mean()
    loss.backward()
    norm = get_total_norm([weight.grad for weight in model.parameters()])
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)
    optimizer.step()
    optimizer.zero_grad()
    pathlib.Path("scale").write_text(str(scale + 1))
"""
NOISE = ("repeat", "rounding-1", "rounding-2")


def failing_pair(folder, variant):
    """The launch, the noise runs that did a set-up, and the losses and records of all of them."""
    (folder / "train.py").write_text(SCRIPT)
    (folder / "data").write_bytes(bytes(range(16)))
    pair = "+experiment=script", setting("recipe.path", folder / "train.py"), "candidate.env.RATE=0.11", "device=cpu"
    pair += (may_write(folder / "set-ups"),)
    launch = twinrun(folder / "out", *pair, setting("recipe.args", f"{{output_dir}} {variant}"))
    assert (launch.code, launch.pair["first_divergence"]["quantity"]) == (1, "update"), launch.text
    runs = [open_run(folder / "out/runs/baseline/noise" / name) for name in NOISE]
    records = [(run.losses, files.file_digest(run.folder / files.probe_step(3))) for run in runs]
    return launch, sorted(name for name in (folder / "set-ups").read_text().split() if name in NOISE), records


@pytest.fixture(scope="module")
def afresh(tmp_path_factory):
    """The records of runs that could not branch, since the script has a file open for writing."""
    _, set_ups, records = failing_pair(folder := tmp_path_factory.mktemp("afresh"), "open-log")
    assert (set_ups, len({digest for _, digest in records})) == (list(NOISE), 3)
    assert "because the script keeps" in files.tail(folder / "out/runs/baseline/noise/repeat" / files.rank_log(0))
    return records


@pytest.mark.ranks
def test_branches_share_one_set_up_and_equal_fresh_runs_in_every_bit(tmp_path, afresh):
    launch, set_ups, records = failing_pair(tmp_path, "slow")
    assert (set_ups, records) == (["repeat"], afresh), launch.text
    for name in NOISE:
        folder = tmp_path / "out/runs/baseline/noise" / name
        assert (open_run(folder).cacheable, (folder / branches.AFTER_SET_UP).exists()) == (True, False)


@pytest.mark.ranks
def test_no_branch_counts_if_the_fork_changed_the_training(tmp_path, afresh):
    launch, set_ups, records = failing_pair(tmp_path, "seeds-at-fork")
    assert (set_ups, records) == (["repeat", *NOISE], afresh)
    assert "could not share a set-up" in launch.text


@pytest.mark.parametrize(
    ("set_up", "obstacle"),
    [
        ("kept = open(sys.executable, 'rb'); lock = multiprocessing.RLock()", "None"),
        ("threading.Thread(target=time.sleep, args=[60], daemon=True).start()", "has started a thread"),
        ("kept = os.pipe()", "keeps pipe:"),
        ("kept = mmap.mmap(-1, 4096)", "shares with other processes"),
    ],
)
def test_what_forbids_a_fork(set_up, obstacle):
    program = (
        "import mmap, multiprocessing, os, sys, threading, time\n"
        "from orchestrator.worker.fork_safety import ForkSafety\n"
        f"safety = ForkSafety()\n{set_up}\nprint(safety.obstacle())"
    )
    assert obstacle in subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT)
