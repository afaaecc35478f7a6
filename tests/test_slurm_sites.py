"""Sites and versions of SLURM that the tests' own cluster is not, by what their programs and logs say."""

import subprocess
from types import SimpleNamespace

import pytest

from orchestrator.errors import UsageError
from orchestrator.launchers.slurm import allocation, head, node, node_messages, resources, submission
from orchestrator.launchers.slurm.ledger import slurm_of
from orchestrator.launchers.slurm.scheduler_calls import Slurm
from orchestrator.plan.inputs.interpreter import Interpreter
from tests.support import plan_for

GPUS = "candidate.parallelism.dp_replicate=2", "checks.level=exact", "launcher=slurm", "launcher.gpus_per_node=8"
CANCELLED = "[2026-01-02T03:04:05.006] error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-02T03:04:05{} ***\n"
EXITED = "srun: error: n2: task 1: Exited with exit code 1\n"


@pytest.fixture
def programs(monkeypatch):
    """`answers` holds each output by a word of its command; `calls` gets each command with its environment."""
    found, run = SimpleNamespace(answers={}, calls=[]), subprocess.run

    def answer(command, **options):
        if command[0] not in ("sbatch", "squeue", "sacct", "scancel", "scontrol"):
            return run(command, **options)
        found.calls.append((command, options["env"]))
        text = next((text for word, text in found.answers.items() if word in command), "")
        return SimpleNamespace(returncode=0, stdout=text)

    monkeypatch.setattr(subprocess, "run", answer)
    monkeypatch.setattr(Interpreter, "has_cuda", True)
    return found


def header(folder, *overrides):
    plan = plan_for(*GPUS, *overrides)
    submission.write_scripts(plan, [plan.pairs[0].candidate], folder)
    lines = (folder / "slurm/batch-1.sh").read_text().splitlines()
    return dict(line.removeprefix("#SBATCH --").partition("=")[::2] for line in lines if line.startswith("#SBATCH"))


@pytest.mark.parametrize(
    ("log", "by_slurm"),
    [
        (CANCELLED.format(" DUE TO TASK FAILURE") + EXITED, False),
        (EXITED + CANCELLED.format(" DUE TO TASK FAILURE"), False),
        (EXITED + CANCELLED.format(""), False),
        (EXITED + "ValueError: DUE TO A TYPO\n" + CANCELLED.format(""), False),
        (CANCELLED.format(" DUE to SIGNAL Terminated") + EXITED, True),
        (CANCELLED.format(""), True),
        *((EXITED + CANCELLED.format(f" DUE TO {why}"), True) for why in ("TIME LIMIT", "PREEMPTION", "JOB REQUEUE")),
    ],
)
def test_a_crash_is_not_taken_for_preemption(log, by_slurm):
    assert head.stopped_by_slurm(log) == by_slurm


def test_a_node_takes_its_own_gpus_or_says_that_there_are_too_few():
    assert [node.own_gpus(2, visible) for visible in ("4,5,6,7", "GPU-a,GPU-b", None)] == ["4,5", "GPU-a,GPU-b", "0,1"]
    with pytest.raises(SystemExit) as stop:
        node.own_gpus(2, "3")
    fault = node_messages.refusal_in(f"0: {stop.value.code}\n{EXITED}")
    assert fault.kind == "job_failed" and "need 2 GPUs on each node, and SLURM gave the step 1" in fault.message


@pytest.mark.parametrize(
    ("config", "partition", "asks"),
    [
        ("DefMemPerCPU            = 1024", "DefMemPerNode=UNLIMITED", True),
        ("DefMemPerCPU            = 8192", "DefMemPerNode=UNLIMITED", False),
        ("DefMemPerCPU            = 8192", "DefMemPerNode=2048", True),
        ("DefMemPerCPU            = 1024", "JobDefaults=DefMemPerGPU=64000", False),
        ("DefMemPerNode           = UNLIMITED", "DefMemPerNode=UNLIMITED", False),
        ("", "", True),
    ],
)
def test_memory_is_asked_for_where_the_sites_default_is_too_little(programs, tmp_path, config, partition, asks):
    listing = f"PartitionName=big\n Default=NO\n DefMemPerNode=900000\n\nPartitionName=main\n Default=YES\n {partition}"
    programs.answers = {"config": config, "partition": listing}
    options = header(tmp_path)
    assert (options["cpus-per-task"], options.get("mem")) == ("4", "7G" if asks else None)


def test_the_users_memory_and_cpus_stand(programs, tmp_path, monkeypatch):
    options = header(tmp_path, "launcher.mem=1G", "launcher.cpus_per_rank=1")
    assert (options["mem"], options["cpus-per-task"]) == ("1G", "2")
    assert "mem" not in header(tmp_path, "launcher.sbatch.mem_per_gpu=9G").keys() | header(
        tmp_path, "launcher.sbatch.mem=null"
    )
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "9G")
    assert "mem" not in header(tmp_path)


def test_a_profiles_variables_give_way_to_the_keys(programs, tmp_path, monkeypatch):
    for name in ("SBATCH_PARTITION", "SBATCH_ACCOUNT", "SBATCH_WAIT", "SBATCH_GRES", "SCANCEL_STATE"):
        monkeypatch.setenv(name, "profile")
    programs.answers = {"sbatch": "12;far\n"}
    header(tmp_path, "launcher.partition=mine")
    assert Slurm().submit(tmp_path / "slurm/batch-1.sh") == "12"
    command, environment = programs.calls[-1]
    assert "--partition=mine" in command
    assert {name for name, value in environment.items() if value == "profile"} == {"SBATCH_PARTITION", "SBATCH_ACCOUNT"}


def test_the_queue_and_the_accounts_of_another_cluster_are_read(programs, tmp_path):
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/cluster").write_text("far")
    programs.answers = {
        "squeue": "CLUSTER: far\n5|N/A|REVOKED|None|/a.sh\n5|N/A|RUNNING|None|/a.sh\n",
        "sacct": "5|RUNNING\n6_0|CANCELLED by 0\n6_[1-2,4%2]|PENDING\n",
    }
    slurm = slurm_of(tmp_path)
    assert [queued.state for queued in slurm.queue()] == ["RUNNING"]
    pending = {("6", index): "PENDING" for index in (1, 2, 4)}
    assert slurm.accounted(["5", "6"]) == {("5", 0): "RUNNING", ("6", 0): "CANCELLED"} | pending
    slurm.cancel(["5"])
    assert ["--clusters=far" in command for command, _ in programs.calls] == [True] * 3


@pytest.mark.parametrize("key", ["sbatch.clusters='a,b'", "sbatch.clusters=all", "controller.clusters=a"])
def test_a_launch_keeps_to_one_cluster(programs, key):
    with pytest.raises(UsageError, match=r"launcher\.sbatch\.clusters"):
        resources.check_one_cluster(plan_for(*GPUS, f"launcher.{key}").launcher)


@pytest.mark.parametrize(
    ("gres", "count"),
    [
        (["gpu:2(IDX:0-1)"], 2),
        (["gpu:h100:8(IDX:0-7)", "gpu:a100:1(IDX:0),gpu:3g.20gb:3(IDX:1,2,3),nic:2"], 4),
        (["gpu:2080:4(IDX:0-3)"], 4),
        ([""], 0),
    ],
)
def test_an_allocations_gpus_are_counted(programs, monkeypatch, gres, count):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    programs.answers = {"job": "".join(f"     Nodes=n1 CPU_IDs=0-3 Mem=0 GRES={one}\n" for one in gres)}
    assert allocation.allocated_gpus() == count


def test_an_allocations_gpus_are_used_where_they_suffice(programs, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    programs.answers = {"job": "     Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0-1)\n"}
    plan = plan_for("candidate.parallelism.dp_replicate=4,8", "launcher=slurm", "launcher.in_allocation=true")
    assert [(pair.candidate.spec.device, pair.candidate.spec.nodes) for pair in plan.pairs] == [("cuda", 2), ("cpu", 1)]
