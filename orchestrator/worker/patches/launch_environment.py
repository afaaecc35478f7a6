"""Turns an accelerate config file into the ranks' environments with accelerate's own code."""

import os
from typing import Any

from orchestrator.worker.patches import find

_LAUNCH = "accelerate.commands.launch"


def _ranks_per_node(args: Any) -> int:
    return args.num_processes // args.num_machines


def _torchrun_variables(args: Any, local_rank: int) -> dict[str, str]:
    node = args.machine_rank or 0
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), node * _ranks_per_node(args) + local_rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), args.num_processes),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": _ranks_per_node(args),
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": args.num_machines,
        "MASTER_ADDR": args.main_process_ip if args.num_machines > 1 else "127.0.0.1",
        "MASTER_PORT": args.main_process_port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    return {name: str(value) for name, value in variables.items()}


def rank_environments(launch_arguments: list[str]) -> list[dict[str, str]]:
    """What each rank of this node would find in `os.environ` after `accelerate launch` with these arguments."""
    parsed = find(_LAUNCH, "launch_command_parser")().parse_args(launch_arguments)
    args, defaults, has_precision = find(_LAUNCH, "_validate_launch_command")(parsed)
    if not (args.use_deepspeed or args.use_fsdp or args.multi_gpu):
        return [find(_LAUNCH, "prepare_simple_launcher_cmd_env")(args)[1]]
    ranks = [_torchrun_variables(args, rank) for rank in range(_ranks_per_node(args))]
    args.main_process_port = 0  # accelerate refuses a port in use, and the run's first rank may be listening already
    if args.use_deepspeed:
        fields = [*defaults.deepspeed_config, "mixed_precision"] if has_precision else defaults.deepspeed_config
        args.deepspeed_fields_from_accelerate_config = ",".join(fields)
        shared = find(_LAUNCH, "prepare_deepspeed_cmd_env")(args)[1]
    else:
        shared = dict(os.environ) | find(_LAUNCH, "prepare_multi_gpu_env")(args)
    return [shared | rank for rank in ranks]
