"""The config file that stock `accelerate launch` is given for a run."""

from typing import Any

from orchestrator.plan.spec import RunSpec


def _fsdp(spec: RunSpec) -> dict[str, Any]:
    return {
        "fsdp_version": spec.side.fsdp.version,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": True,
        "fsdp_offload_params": False,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        "fsdp_activation_checkpointing": spec.side.train.activation_checkpointing,
        # That way of loading puts the whole model on rank 0. The recipes read each rank's share instead.
        "fsdp_cpu_ram_efficient_loading": False,
    }


def _parallelism(spec: RunSpec) -> dict[str, Any]:
    layout = spec.side.parallelism
    sizes = {f"{axis}_size": getattr(layout, axis) for axis in ("dp_replicate", "dp_shard", "tp", "cp")}
    comm = {"cp_comm_strategy": layout.cp_comm} if layout.cp > 1 else {}
    return {f"parallelism_config_{key}": value for key, value in (sizes | comm).items()}


def accelerate_config(spec: RunSpec) -> dict[str, Any]:
    precision = spec.side.train.precision
    # MULTI_GPU is also right for CPU ranks: it is what sends `accelerate launch` through torchrun.
    kind = "FSDP" if spec.accelerate_fsdp else "MULTI_GPU" if spec.world_size > 1 else "NO"
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": kind,
        "num_processes": spec.world_size,
        "num_machines": 1,
        "machine_rank": 0,
        "main_process_port": 0,
        "rdzv_backend": "static",
        "same_network": True,
        "mixed_precision": "no" if precision == "fp32" else precision,
        "use_cpu": spec.device == "cpu" and kind == "NO",
    }
    if spec.accelerate_fsdp:
        config["fsdp_config"] = _fsdp(spec)
        if spec.world_size > 1:
            config["parallelism_config"] = _parallelism(spec)
    return config
