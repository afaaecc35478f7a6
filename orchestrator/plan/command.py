"""The command and the environment that start a run."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from orchestrator import paths
from orchestrator.installed import is_installed
from orchestrator.plan.spec import RunSpec
from orchestrator.record import files
from orchestrator.worker import hash_seeds

# Left over from another launch, these would quietly turn a run into something else.
_INHERITED = re.compile(
    r"(ACCELERATE|FSDP|PARALLELISM_CONFIG|DEEPSPEED|MEGATRON_LM|TORCHELASTIC|PET|OMPI_COMM_WORLD|MV2_COMM_WORLD|PMI)_.*"
    r"|(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|MPI_LOCAL(NRANKS|RANKID)"
    r"|TWINRUN_(LAUNCH|RUN|FINGERPRINTED.*|FOLLOW.*)"
)
_LAUNCH_WITHOUT_SAFE_PATH = (
    "import sys; sys.path[:] = filter(None, sys.path); from accelerate.commands.launch import main; main()"
)
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def inherited_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _INHERITED.fullmatch(name)}


def runs_users_code(spec: RunSpec) -> bool:
    """Whether it is more than a built-in recipe as it was shipped, on installed libraries."""
    side, libraries = spec.side, map(Path, spec.interpreter.packages.values())
    return bool(side.is_script or side.recipe.path or spec.model.code) or not all(map(is_installed, libraries))


def run_variables(spec: RunSpec) -> dict[str, str]:
    """What a run's environment has beyond the inherited one."""
    variables = {
        "PYTHONUNBUFFERED": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        # The number of threads changes the order of sums, so it never follows how busy the machine is.
        "OMP_NUM_THREADS": str(spec.threads),
        "MKL_NUM_THREADS": str(spec.threads),
    }
    if spec.device == "cpu":
        variables |= {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    else:
        # TF32 rounds fp32 products to 10 bits, and only in the kernels that a side happens to get.
        variables["NVIDIA_TF32_OVERRIDE"] = "0"
    if spec.side.is_script and not spec.side.recipe.trackers:
        variables |= _TRACKERS_OFF
    variables |= spec.side.env
    seed = variables.get(hash_seeds.VARIABLE, os.environ.get(hash_seeds.VARIABLE))
    if seed in (None, "", "random"):
        seed = hash_seeds.FIRST if runs_users_code(spec) else "0"
    return variables | {hash_seeds.VARIABLE: seed}


def accelerate_launch(spec: RunSpec) -> list[str]:
    """The command that starts accelerate's launcher, with the working folder kept out of its `sys.path`."""
    if spec.interpreter.release("python") < (3, 11):
        return [spec.interpreter.executable, "-c", _LAUNCH_WITHOUT_SAFE_PATH]
    return [spec.interpreter.executable, "-P", "-m", "accelerate.commands.launch"]


@dataclass(frozen=True)
class Placement:
    """Of a node, in a run that has several."""

    node: int
    first_host: str


def launch_arguments(
    folder: Path, port: int, write_in: Path | None = None, placed: Placement | None = None
) -> list[str]:
    return [
        *(("--machine_rank", str(placed.node), "--main_process_ip", placed.first_host) if placed else ()),
        *("--config_file", str(folder / files.ACCELERATE_CONFIG)),
        *("--main_process_port", str(port)),
        *(str(paths.WORKER_ENTRY), str(folder / files.SPEC), str(write_in or folder)),
    ]
