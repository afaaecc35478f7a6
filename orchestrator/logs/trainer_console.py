"""The Trainer prints no step. Its progress bar shows it, and its epochs put the lines in order."""

import itertools
import re
import statistics
from collections.abc import Iterator

from orchestrator.logs.fields import field_texts, value_field

_BAR = r"\d%\|[^|\n]*\| *(\d+)/(\d+) \["
_ANY_BAR = re.compile(_BAR)
# To print a line, tqdm blanks its bar and draws it again. That shows even where the line itself is held in a buffer.
_REDRAWN_BAR = re.compile(rf" {{20}}\n+(?:\{{.*\n+)? *\d*{_BAR}")
_EPOCH, _LEARNING_RATE = value_field("epoch"), value_field("learning_rate")
_RECENT = 4  # lines among which another rank's copy is looked for


def _record(line: str) -> str:
    return line[line.rfind("{", 0, line.find("'loss'")) : line.rfind("}") + 1]


def without_copies(lines: list[str]) -> list[str]:
    """Each line's dictionary alone, without those that another rank has just printed."""
    records: list[str] = []
    for record in map(_record, lines):
        if record not in records[-_RECENT:]:
            records.append(record)
    return records


def _epochs(records: list[str]) -> list[float]:
    return [float(text or 0) for text in field_texts(_EPOCH, records)]


def _at_redrawn_bars(text: str, count: int) -> list[int]:
    bars = _REDRAWN_BAR.findall(text)
    total = statistics.mode(total for _, total in bars) if bars else None  # an evaluation's bar has another
    steps = [int(step) for (step, of), _ in itertools.groupby(bars) if of == total]
    if len(steps) > max(count, 2):  # evaluations and the closing summary are printed in the same way
        interval = statistics.mode(later - earlier for earlier, later in itertools.pairwise(steps))
        steps = [step for step in steps if step == 1 or step % max(interval, 1) == 0]
    return steps


def _at_preceding_bars(text: str) -> Iterator[int]:
    pieces = text.split("'loss': ")[:-1]
    for piece in pieces:
        if bars := _ANY_BAR.findall(piece[-500:]):
            yield int(bars[-1][0])


def _are_even(steps: list[int], epochs: list[float]) -> bool:
    """Whether the steps keep one interval, apart from a first line at step 1 and from restarts."""
    pairs = zip(itertools.pairwise(steps), itertools.pairwise(epochs), strict=True)
    gaps = {later - earlier for (earlier, later), (before, after) in pairs if earlier != 1 and after > before}
    interval = max(gaps, default=1)
    return len(gaps) <= 1 and interval > 0 and all(step == 1 or (step and step % interval == 0) for step in steps)


def steps_from_bar(text: str, records: list[str]) -> list[int] | None:
    """The step of each record, if the progress bar tells them all."""
    if "%|" not in text:
        return None
    epochs = _epochs(records)
    steps = _at_redrawn_bars(text, len(records))
    if len(steps) != len(records):
        steps = [step for step, _ in itertools.groupby(_at_preceding_bars(text))]
    return steps if len(steps) == len(records) and _are_even(steps, epochs) else None


def line_numbers(records: list[str]) -> list[int]:
    """A number for each record, from 1. After a restart, a record gets the number of the one that it repeats."""
    epochs = _epochs(records)
    numbers: list[int] = []
    for index, epoch in enumerate(epochs):
        if index and epoch < epochs[index - 1]:
            numbers.append(numbers[_repeated(records, epochs, index)])
        else:
            numbers.append(numbers[-1] + 1 if numbers else 1)
    return numbers


def _repeated(records: list[str], epochs: list[float], index: int) -> int:
    """The earlier record that a restart begins with. Epochs are rounded, so the rest of the line decides a tie."""
    later = [earlier for earlier in range(index) if epochs[earlier] >= epochs[index]]
    rate, *rates = field_texts(_LEARNING_RATE, [records[at] for at in (index, *later)])
    same_line = [at for at in later if records[at] == records[index]]
    same_rate = [at for at, other in zip(later, rates, strict=True) if other == rate and epochs[at] == epochs[index]]
    return (same_line or same_rate or later)[0]
