"""A loss log, whatever its format was."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import UsageError

Row = tuple[int, str]  # a step, and its loss as it was written

_STEP_NAMES = ("train/global_step", "global_step", "current_steps", "step", "steps", "_step", "iteration", "iter")
_LOSS_NAMES = re.compile(r"(.* - )?((train(ing)?[/_ ])?(lm[ _])?loss(/train)?|loss_metrics/global_avg_loss)")
_ONES = str.maketrans("23456789", "1" * 8)
_NOT_TRAINING = re.compile(r"eval|val|test|scale|__min$|__max$")


@dataclass(frozen=True)
class Log:
    path: Path
    format: str
    column: str
    losses: dict[int, float]
    decimals: int | None  # the log's rounding: to so many decimal places,
    digits: int | None  # or to so many significant ones


def _plain(name: str) -> str:
    return " ".join(name.lower().split())


def step_column(names: Iterable[str]) -> str | None:
    spelt = {_plain(name): name for name in names}
    return next((spelt[name] for name in _STEP_NAMES if name in spelt), None)


def loss_columns(names: Iterable[str]) -> list[str]:
    """The likely loss columns. The Trainer's `train_loss`, beside `loss`, is the mean of a whole run."""
    spelt = {name: _plain(name) for name in names}
    usual = [name for name, plain in spelt.items() if _LOSS_NAMES.fullmatch(plain)]
    if {"loss", "train/loss"} & set(spelt.values()):
        usual = [name for name in usual if spelt[name] != "train_loss"]
    return usual or [name for name, plain in spelt.items() if "loss" in plain and not _NOT_TRAINING.search(plain)]


def choose_column(path: Path, names: Sequence[str], asked: str | None) -> str:
    found = [name for name in names if _plain(name) == _plain(asked)] if asked else loss_columns(names)
    if len(found) == 1:
        return found[0]
    if found:
        problem = "has several loss columns"
    elif asked:
        problem = f"has no column {asked!r}"
    else:
        problem = "has no loss columns"
    choices = ", ".join(map(repr, (found or names)[:30]))
    raise UsageError(f"{path} {problem}. Choose with --column, from: {choices}.")


def _precision(texts: Sequence[str]) -> tuple[int | None, int | None]:
    """The decimals and significant digits that a log was rounded to. Its longest numbers tell, as zeros are dropped."""
    decimals = digits = 0
    # Without an exponent only the places of the zeros matter, which leaves few forms to look at.
    forms = set("\n".join(texts).translate(_ONES).split("\n"))
    if any("e" in form.lower() for form in forms):
        forms = set(texts)
    for text in forms:
        mantissa, _, exponent = text.lower().partition("e")
        whole, _, fraction = mantissa.strip().lstrip("+-").partition(".")
        if (whole + fraction).isdigit():
            decimals = max(decimals, len(fraction) - int(exponent or 0))
            digits = max(digits, len((whole + fraction).lstrip("0")))
    # Numbers this short were typed or are exact. To allow for their rounding would let anything pass.
    return (decimals, digits) if digits >= 3 and decimals >= 2 else (None, None)


def _by_step(path: Path, steps: Sequence[int], texts: Sequence[str]) -> dict[int, float]:
    with contextlib.suppress(ValueError):  # all at once is several times faster
        if len(losses := dict(zip(steps, map(float, texts), strict=True))) == len(texts):
            return losses
    losses = {}
    for step, text in zip(steps, texts, strict=True):
        try:
            loss = float(text)
        except ValueError:
            raise UsageError(f"{path}: the loss at step {step} is {text!r}, which is not a number.") from None
        if step in losses and repr(losses[step]) != repr(loss):
            raise UsageError(f"{path} has two losses for step {step}: {losses[step]} and {loss}. Keep one run's rows.")
        losses[step] = loss
    return losses


def build_log(path: Path, kind: str, column: str, steps: Sequence[int], texts: Sequence[str]) -> Log:
    """The log of these losses, whose `texts` are as they were written."""
    if not texts:
        raise UsageError(f"{path} holds no losses.")
    return Log(path, kind, column, _by_step(path, steps, texts), *_precision(texts))


def columns(rows: list[Row]) -> tuple[list[int], list[str]]:
    return [step for step, _ in rows], [text for _, text in rows]


def to_step(path: Path, text: object) -> int:
    if type(text) is int:
        return text
    try:
        if (step := float(str(text))).is_integer():
            return int(step)
    except ValueError:
        pass
    raise UsageError(f"{path}: the step {text!r} is not a whole number.")
