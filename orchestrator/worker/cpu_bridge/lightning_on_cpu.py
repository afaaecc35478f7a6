"""Gives Lightning's Trainer and Fabric CPU ranks where they ask for GPUs, and lets them run FSDP there."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.worker.cpu_bridge import stand_ins
from orchestrator.worker.patches import around, find, lightning_packages
from orchestrator.worker.patches.imports import when_imported

_GPU = "Lightning's GPU accelerator"


def _count(devices: Any, ranks_on_node: int) -> Any:
    """The number of processes, from any way to choose GPUs."""
    if devices in ("auto", -1, "-1"):
        return ranks_on_node
    if isinstance(devices, str) and "," in devices:
        return len([index for index in devices.split(",") if index.strip()])
    return devices if isinstance(devices, int | str) else len(devices)


def _choose_devices(ranks_on_node: int, original: Callable[..., None], connector: Any) -> None:
    accelerator = connector._accelerator_flag
    if accelerator == "cuda" or type(accelerator).__name__ == "CUDAAccelerator":
        stand_ins.note(_GPU)
        connector._accelerator_flag = "cpu"
    connector._devices_flag = _count(connector._devices_flag, ranks_on_node)
    original(connector)


@contextlib.contextmanager
def _as_if_on_cuda(connector: Any) -> Iterator[None]:
    real, connector._accelerator_flag = connector._accelerator_flag, "cuda"
    try:
        yield
    finally:
        connector._accelerator_flag = real


def _allow_fsdp(original: Callable[..., None], connector: Any) -> None:
    strategy = connector._strategy_flag
    if "fsdp" not in (strategy if isinstance(strategy, str) else type(strategy).__name__).lower():
        return original(connector)
    stand_ins.note("the GPUs of Lightning's FSDP")
    with _as_if_on_cuda(connector):
        original(connector)


def _keep_precision(original: Callable[..., Any], connector: Any) -> Any:
    """On the CPU, Lightning would put bf16 in place of fp16, and drop the gradient scaler."""
    with _as_if_on_cuda(connector) if _GPU in stand_ins.used() else contextlib.nullcontext():
        return original(connector)


def _patch(module: str, connector: str, ranks_on_node: int) -> None:
    find(module, connector)._choose_gpu_accelerator_backend = staticmethod(lambda: "cuda")
    choose_devices = functools.partial(_choose_devices, ranks_on_node)
    around(module, f"{connector}._set_parallel_devices_and_init_accelerator", choose_devices)
    around(module, f"{connector}._check_strategy_and_fallback", _allow_fsdp)
    around(module, f"{connector}._check_and_init_precision", _keep_precision)


def _patch_fabric_run(module: str, ranks_on_node: int) -> None:
    around(module, "_get_num_processes", lambda original, accelerator, devices: int(_count(devices, ranks_on_node)))


def install(ranks_on_node: int) -> None:
    connectors = {f"{package}.connector": "_Connector" for package in lightning_packages.FABRIC}
    for package in lightning_packages.TRAINER:
        connectors[f"{package}.trainer.connectors.accelerator_connector"] = "_AcceleratorConnector"
    for module, connector in connectors.items():
        when_imported(module, functools.partial(_patch, module, connector, ranks_on_node))
    for module in (f"{package}.cli" for package in lightning_packages.FABRIC):
        when_imported(module, functools.partial(_patch_fabric_run, module, ranks_on_node))
