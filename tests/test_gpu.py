import pytest
import torch

from tests.support import twinrun


def assert_passes_on_cuda(launch):
    assert launch.code == 0, launch.text
    for pair in launch.result["pairs"]:
        seen = pair["candidate"]["observed"]
        assert (seen["device"], seen["cpu_bridge"]) == ("cuda", False)
        assert seen["world_size"] == 1 or "nccl" in seen["backend"]


@pytest.mark.gpu
def test_one_gpu_in_every_precision(tmp_path):
    names = "+experiment=grad_accum_equivalence,activation_checkpointing"
    assert_passes_on_cuda(twinrun(tmp_path, "-m", names, "train.precision=fp32,bf16,fp16"))


@pytest.mark.gpu
def test_a_warm_start_on_cuda_matches_a_cold_one(tmp_path):
    arguments = "+experiment=grad_accum_equivalence", "device=cuda", "cache=false"
    warm, cold = (twinrun(tmp_path / start, *arguments, f"launcher.start={start}") for start in ("warm", "cold"))
    assert_passes_on_cuda(warm)
    assert warm.losses(warm.pair["baseline"]) == pytest.approx(cold.losses(cold.pair["baseline"]), rel=1e-6)


@pytest.mark.gpu(2)
def test_layouts_over_nccl(tmp_path):
    names = "+experiment=cp_equivalence,fsdp_equivalence,tp_equivalence,ep_equivalence"
    assert_passes_on_cuda(twinrun(tmp_path, "-m", names, "device=cuda", "train.precision=bf16"))


@pytest.mark.gpu
def test_fp8_uses_real_kernels_where_there_are_any(tmp_path):
    launch = twinrun(tmp_path, "-m", "+experiment=fp8_equivalence", "parallelism.dp_shard=1", "recipe=trainer,loop")
    assert_passes_on_cuda(launch)
    for pair in launch.result["pairs"]:
        assert pair["candidate"]["observed"]["fp8"]["emulated"] == (torch.cuda.get_device_capability() < (8, 9))


@pytest.mark.gpu
def test_compile_and_resume_on_one_gpu(tmp_path):
    assert_passes_on_cuda(twinrun(tmp_path / "compile", "+experiment=compile_equivalence"))
    assert_passes_on_cuda(
        twinrun(tmp_path / "resume", "+experiment=resume_equivalence", "case=same_layout", "parallelism.dp_shard=1")
    )
