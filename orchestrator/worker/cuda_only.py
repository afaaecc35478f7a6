"""Names what a script needed that exists only on CUDA, from the error that a CPU rank raised."""

import re
import traceback

KERNEL_PACKAGES = ("triton", "flash_attn", "flash_attn_interface", "xformers", "apex", "transformer_engine")

_NO_CPU_KERNEL = re.compile(r"Could not run '([\w:.]+)' with arguments from the 'CPU' backend")
_NO_ATTENTION = re.compile(r"No (viable backend for scaled_dot_product_attention|available kernel)")
_NO_GPU = re.compile(
    r"not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|dummy base class|0 active drivers|ATen_cuda|"
    r"not linked with support for cuda|Cannot access accelerator|'torch._C' has no attribute '_cuda|"
    r"with arguments from the 'CUDA' backend|must be (on|a) CUDA"
)


class CudaOnlyError(RuntimeError):
    """A kernel was called of which the CPU bridge has only the name, which is the error's argument."""

    def __str__(self) -> str:
        return f"{self.args[0]} cannot run on the CPU"


def _scripts_call(error: BaseException) -> str:
    """The last line that ran outside torch and twinrun."""
    inside = re.compile(r"[/\\](torch|triton|orchestrator[/\\]worker)[/\\]")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not inside.search(frame.filename)]
    return f"`{frames[-1].line}`" if frames and frames[-1].line else "This call"


def needed_cuda(error: BaseException) -> str | None:
    """The kernel or the call that needed a GPU, if that is what this error comes from."""
    message = str(error)
    if isinstance(error, CudaOnlyError):
        return "It"
    if found := _NO_CPU_KERNEL.search(message):
        return f"The kernel {found[1]}"
    if _NO_ATTENTION.search(message):
        return "The attention kernel that the script allows"
    return _scripts_call(error) if _NO_GPU.search(message) else None
