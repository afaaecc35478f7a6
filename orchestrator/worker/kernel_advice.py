"""Turns the errors that come from known limits of CUDA's kernels into what to change."""

import traceback

from orchestrator.record.spec import RecordedSpec
from orchestrator.worker.cuda_only import needed_cuda


def kernel_advice(error: BaseException, spec: RecordedSpec) -> str | None:
    """What to change, if this error comes from a known limit of torch's kernels."""
    message, cp = str(error), spec.side.parallelism.cp
    frames = traceback.extract_tb(error.__traceback__)
    in_ring = any("_context_parallel" in frame.filename for frame in frames)
    if in_ring and "mixed torch.Tensor and DTensor" in message:
        return (
            "Attention fell back to the math kernel, which context parallelism cannot use, as it does on CUDA in fp32 "
            "with grouped key/value heads. Train in bf16, or repeat the key/value heads and leave enable_gqa out."
        )
    if cp > 1 and any(frame.name == "_merge_one" for frame in frames):
        return (
            f"Ring attention on the efficient kernel, which fp32 gets on CUDA, needs rows of a multiple of {64 * cp} "
            "tokens (64 x parallelism.cp). Pad the rows to such a length, or train in bf16."
        )
    if "divisible by 16" in message:
        return (
            "Real fp8 kernels need the number of tokens in a micro-batch to be a multiple of 16. Pad the batch, or "
            "set pad_inner_dim=True in torchao's Float8LinearConfig."
        )
    if spec.strict_kernels and "does not have a deterministic implementation" in message:
        return "checks.level=exact allows only deterministic kernels on CUDA. Use checks.level=rounding."
    if spec.device == "cpu" and (needed := needed_cuda(error)):
        if not spec.cpu_bridge:
            return f"{needed} needs CUDA, and cpu_bridge is off."
        return f"{needed} exists only on CUDA, and the CPU bridge has no stand-in for it. Turn it off, or run on GPUs."
    return None
