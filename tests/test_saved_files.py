"""Reading what a script has saved."""

import argparse
import os
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from orchestrator.engine.saved_files.sketching import sketch_saved_files
from orchestrator.engine.saved_files.torch_archive import read_torch_archive
from orchestrator.record import files
from orchestrator.record.holdings import read_holdings


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def output(tmp_path):
    (tmp_path / files.SCRIPT_OUTPUT).mkdir()
    return tmp_path / files.SCRIPT_OUTPUT


def sketched(output):
    sketch_saved_files(output.parent)
    return {holding.name: holding for holding in read_holdings(output.parent / files.SAVED_FILES)}


def test_no_pickled_code_is_run(output):
    trap = Trap(output / "sprung")
    torch.save({"trap": trap, "weight": torch.ones(3)}, output / "new.pt")
    torch.save(trap, output / "legacy.pt", _use_new_zipfile_serialization=False)
    np.save(output / "objects.npy", np.array([trap]))
    (output / "plain.pkl").write_bytes(pickle.dumps(trap))
    found = sketched(output)
    assert not (output / "sprung").exists()
    assert list(found.pop("new.pt").tensors) == ["weight"]
    assert [name for name, holding in found.items() if holding.unreadable] == ["legacy.pt", "objects.npy", "plain.pkl"]


def test_tensors_are_found_in_any_object(output):
    model, table = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)), torch.randn(4, 6).bfloat16()
    options = argparse.Namespace(view=table[1:, ::2].T, kinds={torch.float32, len}, empty=torch.zeros(0))
    options.itself = options
    torch.save({"model": model, "options": [options], "counts": torch.arange(3)}, output / "all.ckpt")
    expected = {f"model.{name}": value for name, value in model.state_dict().items() if value.is_floating_point()}
    found = dict(read_torch_archive(output / "all.ckpt"))
    torch.testing.assert_close(found, expected | {"options.0.view": options.view}, rtol=0, atol=0)


def test_a_tensor_with_attributes_is_found(output):
    weight = torch.randn(2, 3)
    weight.was_cloned = True
    torch.save({"model": {"weight": weight}}, output / "gathered.pt")
    torch.testing.assert_close(dict(read_torch_archive(output / "gathered.pt")), {"model.weight": weight})


def test_a_tensor_has_one_sketch_in_every_format(output):
    weight = torch.randn(30, 40)
    torch.save({"w": weight}, output / "no suffix")
    save_file({"w": weight}, output / "a.safetensors")
    np.savez(output / "b.npz", w=weight.numpy())
    sketches = [holding.sketches["w"] for holding in sketched(output).values()]
    assert [sketch.equal(sketches[0]) for sketch in sketches] == [True] * 3


@pytest.mark.parametrize("name", ["cut.pt", "cut.safetensors"])
def test_a_file_that_is_cut_off_is_listed_as_unreadable(output, name):
    save = torch.save if name.endswith(".pt") else save_file
    save({"w": torch.ones(500)}, output / name)
    os.truncate(output / name, 900)
    (output / "notes.json").write_text('{"loss": ')
    assert {key: holding.unreadable for key, holding in sketched(output).items()} == {name: True}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_is_read_as_one_file(output):
    state = {"model": {"w": torch.randn(30, 40), "scale": torch.tensor(2.0)}, "step": 3, "counts": torch.arange(3)}
    torch.save(state, output / "plain.pt")
    for name in ("whole", "cut"):
        dcp.save(state, checkpoint_id=output / name)
    os.truncate(output / "cut/__0_0.distcp", 900)
    found = sketched(output)
    torch.testing.assert_close(found["whole/"].sketches, found["plain.pt"].sketches, rtol=0, atol=0)
    assert (sorted(found), found["cut/"].unreadable) == (["cut/", "plain.pt", "whole/"], True)


def test_names_that_differ_in_their_time_are_matched_by_the_latest(output):
    for age, name in enumerate(("run_20260102-030406", "run_20260102-030405", "step_1000", "1767323045.25")):
        (output / name).mkdir()
        torch.save(torch.ones(age + 1), output / name / "model.pt")
        os.utime(output / name / "model.pt", (100 - age, 100 - age))
    sizes = {name.split()[0]: holding.tensors[""].shape for name, holding in sketched(output).items()}
    expected = ("run_TIME", "run_20260102-030405", "step_1000", "TIME")
    assert sizes == {f"{name}/model.pt": [size] for size, name in enumerate(expected, 1)}
