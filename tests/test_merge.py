"""The merge, on synthetic files of many ranks."""

import math

import pytest
import torch

from benchmarks.rank_files import Rank
from orchestrator.record import files
from orchestrator.record.merge import Merge
from orchestrator.record.run import BadRecord
from orchestrator.record.tensor_file import raw_bytes
from orchestrator.record.trace import ModelTensors, read_step
from tests.synthetic import draw


def sketches(rank, *seed):
    """They follow from each tensor's name and shard, so replicas agree."""
    return torch.cat([draw(*seed, rank.shard, ord(name), rows=1) for name in rank.names])


def write(ranks, step):
    for rank in ranks:
        weights = sketches(rank, 0) + step * sketches(rank, 1)
        content = rank.step(sketches(rank, 2), weights, [rank.number], weights[0]) if step else rank.start(weights)
        rank.write(step, content)


def merged(ranks, steps=1):
    for step in range(steps + 1):
        write(ranks, step)
    Merge(ranks[0].folder, len(ranks), 1).finish(steps, saved=False)
    return [read_step(ranks[0].folder, step) for step in range(steps + 1)]


def test_the_shards_of_512_ranks_add_up_and_a_wrong_replica_is_named(tmp_path):
    ranks = [Rank(tmp_path, number, ["a", "b"], number % 128, 128) for number in range(512)]
    write(ranks, 0)
    write(ranks, 1)
    wrong = sketches(ranks[389], 2) + torch.tensor([[0.0], [1.0]])
    ranks[389].write(1, ranks[389].step(wrong, sketches(ranks[389], 0) + sketches(ranks[389], 1), [389], wrong[0]))
    Merge(tmp_path, 512, 1).finish(1, saved=False)
    step = read_step(tmp_path, 1)
    for quantity, seed in (("gradient", 2), ("update", 1)):
        torch.testing.assert_close(
            step[f"{quantity}.sketch"], sum(sketches(rank, seed) for rank in ranks[:128]).float()
        )
    assert step["gradient.spread"].tolist() == [0, pytest.approx(math.sqrt(509))]
    assert (step["gradient.spread_ranks"][1].tolist(), len(step["batch"])) == ([389 % 128, 389], 512)


def test_ranks_may_hold_different_tensors_in_any_order(tmp_path):
    start, step = merged([Rank(tmp_path, 0, ["a", "t"]), Rank(tmp_path, 1, ["b", "c", "t"])])
    model = ModelTensors.of(start)
    assert (list(model.parameters), model.on_some_ranks) == (["a", "t", "b", "c"], ["a", "b", "c"])
    torch.testing.assert_close(step["gradient.sketch"], sketches(Rank(tmp_path, 0, list("atbc")), 2).float())
    assert (step["lr"].tolist(), step["gradient.spread"].tolist()) == ([0.01] * 4, [0] * 4)
    assert step["gradient.spread_ranks"].tolist() == [[0, 0], [0, 1], [0, 0], [0, 0]]


def test_a_missing_shard_is_a_bad_record(tmp_path):
    with pytest.raises(BadRecord, match="do not add up"):
        merged([Rank(tmp_path, number, ["a"], number, 3) for number in range(2)])


def test_scratch_stays_bounded_and_a_merge_that_was_cut_off_goes_on(tmp_path):
    whole, live = ([Rank(tmp_path / name, number, ["a"], number, 2) for number in range(2)] for name in "wl")
    write(live, 0)
    for step in range(1, 13):
        write(live[:1], step)
        Merge(tmp_path / "l", 2, 1).advance(step)  # a new one each time, which must wait for rank 1
        write(live[1:], step)
        assert len(list((tmp_path / "l" / files.SCRATCH).iterdir())) <= 2 + 2 + 1
    Merge(tmp_path / "l", 2, 1).finish(12, saved=False)
    merged(whole, 12)
    for path in (tmp_path / "w" / files.PROBE).iterdir():
        assert path.read_bytes() == (tmp_path / "l" / files.PROBE / path.name).read_bytes()


def test_a_tensor_that_joins_after_a_step_was_merged_gets_a_row_there(tmp_path):
    early, late, merge = [Rank(tmp_path, 0, ["a"])], [Rank(tmp_path, 0, ["a", "b"])], Merge(tmp_path, 1, 1)
    write(early, 0)
    write(early, 1)
    merge.advance(1)
    write(late, 0)
    write(late, 2)
    merge.advance(2)
    merge.finish(2, saved=False)
    first, second = read_step(tmp_path, 1), read_step(tmp_path, 2)
    assert (first["gradient.seen"].tolist(), first["update.seen"].tolist()) == ([1, 0], [1, 1])
    assert (first["update.sketch"][1].any(), first["lr"][1].isnan()) == (False, True)
    torch.testing.assert_close(second["update.sketch"][1], 2 * sketches(late[0], 1)[1].float())


def test_a_rank_may_add_a_tensor_while_its_first_file_is_being_merged(tmp_path, monkeypatch):
    early, late, merge = [Rank(tmp_path, 0, ["a"])], [Rank(tmp_path, 0, ["a", "b"])], Merge(tmp_path, 1, 1)
    write(early, 0)
    write(early, 1)
    over_ranks = merge._over_ranks
    monkeypatch.setattr(merge, "_over_ranks", lambda *arguments: write(late, 0) or over_ranks(*arguments))
    merge.advance(1)
    write(late, 2)
    merge.finish(2, saved=False)
    assert read_step(tmp_path, 2)["gradient.seen"].tolist() == [1, 1]


@pytest.mark.ranks
def test_a_tensor_of_two_gibibytes_can_be_written():
    assert len(raw_bytes(torch.empty(2**29 + 1))) == 2**31 + 4
