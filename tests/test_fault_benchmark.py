"""How the fault benchmark counts."""

import pytest

from benchmarks.faults import tally
from benchmarks.faults.cases import Case, Fault
from benchmarks.faults.score import Outcome

FAULTY = Case("late", "fp32", (), Fault("late", (), "gradient", step=3))
CORRECT, CORRECT_IN_BF16 = Case("ddp", "fp32", ()), Case("ddp", "bf16", ())


def outcome(case, verdict, place=None, *, weak=False):
    return Outcome(case, "twinrun", verdict, place, weak)


@pytest.mark.parametrize(
    ("found", "problems"),
    [
        (outcome(FAULTY, "fail", (3, "gradient")), []),
        (outcome(FAULTY, "fail", (4, "gradient")), ["too few placed in fp32"]),
        (outcome(FAULTY, "pass"), ["missed", "too few placed in fp32"]),
        (outcome(FAULTY, "skipped"), ["missed", "too few placed in fp32"]),
        (outcome(CORRECT, "fail"), ["false alarm"]),
        (outcome(CORRECT, "error"), ["no verdict"]),
        (outcome(CORRECT, "pass", weak=True), ["weak"]),
        (outcome(CORRECT_IN_BF16, "pass", weak=True), []),
    ],
)
def test_what_is_held_against_twinrun(found, problems):
    assert [line.partition(":")[0] for line in tally.problems([found])] == problems


def test_the_table_counts_no_skipped_layout_as_a_correct_pair():
    found = [outcome(CORRECT, verdict) for verdict in ("pass", "fail", "skipped")]
    found += [outcome(CORRECT, "pass", weak=True), outcome(FAULTY, "fail", (4, "loss")), outcome(FAULTY, "error")]
    assert tally.table(found).splitlines()[2:] == ["| fp32 | twinrun | 1 of 2 | 0 | 1 of 3 | 1 | 1 |"]
