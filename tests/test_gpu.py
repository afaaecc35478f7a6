import pytest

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
