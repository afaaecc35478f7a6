"""Which of a log's names are the step, the training loss and the gradient norm."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from orchestrator.errors import UsageError

_STEP_NAMES = ("train/global_step", "global_step", "current_steps", "step", "steps", "_step", "iteration", "iter")
_USUAL_LOSS = re.compile(r"(.* - )?((train(ing)?[/_ ])?(lm[ _])?loss(/train)?|loss_metrics/global_avg_loss)")
# What may follow "loss" in the name of one. Any other word makes it something else, as in `loss_weight`.
_ENDS_IN_LOSS = re.compile(
    r"loss(es)?([\W_]+(train(ing)?|step|batch|epoch|avg|mean|total|value|lm|ce|nll|smoothed))*( ?[(\[].*[)\]])?$"
)
_OTHER_LOSS = re.compile(
    r"eval|val(?!ue)|test|gloss|balanc|(?<![a-z])(aux(iliary)?|z|router|moe|mtp|kl|reg(ulari[sz]ation)?|best|min|max)"
    r"(?=loss|[^a-z])"
)
_NORM = re.compile(r"(train(ing)?[/_ ])?((global|total)[_ ])?(grad(ient)?[-_ /]?|g)norm(/train)?")
_OF_THE_TRAINER = ({"epoch", "learning_rate"}, {"current_steps"}, {"train/loss"})


def _plain(name: str) -> str:
    return " ".join(name.lower().split())


def _split_run(name: str) -> tuple[str, str]:
    """The run and the metric in a name such as W&B's `run - train/loss`."""
    run, _, metric = _plain(name).rpartition(" - ")
    return run, metric


def step_column(names: Iterable[str]) -> str | None:
    spelt = {_plain(name): name for name in names}
    return next((spelt[name] for name in _STEP_NAMES if name in spelt), None)


def loss_columns(names: Iterable[str]) -> list[str]:
    """The likely loss columns. The Trainer's `train_loss`, beside `loss`, is the mean of a whole run."""
    spelt = {name: _plain(name) for name in names}
    usual = [name for name, plain in spelt.items() if _USUAL_LOSS.fullmatch(plain)]
    if {"loss", "train/loss"} & set(spelt.values()):
        usual = [name for name in usual if spelt[name] != "train_loss"]
    metrics = {name: _split_run(name)[1] for name in spelt}
    return usual or [
        name for name, text in metrics.items() if _ENDS_IN_LOSS.search(text) and not _OTHER_LOSS.search(text)
    ]


def norm_column(names: Iterable[str], loss: str) -> str | None:
    """The gradient norm of the run that the loss column belongs to."""
    for name in names:
        run, metric = _split_run(name)
        if name != loss and run == _split_run(loss)[0] and _NORM.fullmatch(metric):
            return name
    return None


def are_the_trainers(names: Iterable[str]) -> bool:
    """Whether these are the names that the Trainer logs, whose loss is the mean since its last line."""
    metrics = {_split_run(name)[1] for name in names}
    return any(telling <= metrics for telling in _OF_THE_TRAINER)


def matching_columns(names: Sequence[str], asked: str | None) -> list[str]:
    return [name for name in names if _plain(name) == _plain(asked)] if asked else loss_columns(names)


def choose_column(path: Path, names: Sequence[str], asked: str | None) -> str:
    found = matching_columns(names, asked)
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
