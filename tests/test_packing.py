"""A step's file leaves out what can be worked out, and nothing that a check could see."""

import pytest
import torch

from orchestrator.record.packing import pack, unpack
from orchestrator.record.tensor_file import read_tensors, write_tensors
from tests.synthetic import draw


def step_with(gradient, clipping):
    return {"gradient.sketch": gradient, "clipping.sketch": clipping, "update.sketch": draw(7).float()}


def through_a_file(tensors, path):
    write_tensors(path, pack(tensors), {})
    return unpack(read_tensors(path)[0])


@pytest.mark.parametrize("odd", [0.0, torch.nan, torch.inf, 1e-30, 1e30])
@pytest.mark.parametrize("clip", [lambda sketch: sketch, lambda sketch: sketch.clamp(-1, 1), torch.zeros_like])
def test_sketches_come_back_as_they_were(tmp_path, odd, clip):
    gradient = draw(5).float()
    gradient[0, 64:] = 0
    gradient[1] *= odd
    tensors = step_with(gradient, clip(gradient))
    found = through_a_file(tensors, tmp_path / "step")
    torch.testing.assert_close(found, tensors, rtol=2.5e-7 if odd == 1e-30 else 0, atol=0, equal_nan=True)


def test_a_clipped_gradient_takes_no_room_unless_it_is_more_than_a_multiple(tmp_path):
    gradient = draw(5).float()
    clipping = 0.37 * gradient
    clipping[2] += 4e-7 * 0.37 * draw(6)[2].float()
    assert pack(step_with(gradient, clipping))["clipping.lengths"].tolist() == [0, 0, 509]
    found = through_a_file(step_with(gradient, clipping), tmp_path / "step")["clipping.sketch"]
    assert torch.equal(found[2], clipping[2])
    assert ((found - clipping).norm(dim=1) < 1e-7 * clipping.norm(dim=1)).all()
