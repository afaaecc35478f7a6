"""The check on the files that both sides of a script leave in `{output_dir}`.

A weight that differs fails. So does an optimizer's state, where the sides split their batches alike. Anything else
may rightly depend on a rank's own rows, so a difference in it is listed as unproven.
"""

import dataclasses
import re
import statistics
from collections.abc import Iterator

from orchestrator.checks.case import Case
from orchestrator.checks.evidence import Evidence
from orchestrator.checks.numeric.derived import Weights, distance, length
from orchestrator.checks.restarts import has_resumed
from orchestrator.checks.script_state import changed_buffers, split_alike
from orchestrator.checks.verdict import Check, percent
from orchestrator.record import files
from orchestrator.record.holdings import Holding, read_holdings
from orchestrator.record.run import Run
from orchestrator.wording import plural, some

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_COSTS = re.compile(r"time|sec|mem|flos|flops|speed|throughput|elapsed|duration|mfu", re.IGNORECASE)
_STATE_MARGIN = 4.0  # beyond the gradients' own, since an optimizer's moments gather many steps' errors
_FAINT = 1e-3


def _plain_names(holding: Holding, rename: dict[str, str]) -> Holding:
    """With its tensors named as the probe names them, unless two would then share a name."""
    names = {key: f".{_WRAPPERS.sub('', key)}." for key in holding.tensors}
    for old, new in rename.items():
        names = {key: name.replace(f".{old}.", f".{new}." if new else ".") for key, name in names.items()}
    if len(set(names.values())) < len(names):
        return holding
    tensors = {names[key][1:-1]: tensor for key, tensor in holding.tensors.items()}
    return dataclasses.replace(
        holding, tensors=tensors, sketches=dict(zip(tensors, holding.sketches.values(), strict=True))
    )


def _saved(run: Run) -> dict[str, Holding]:
    holdings = read_holdings(run.folder / files.SAVED_FILES)
    return {holding.name: _plain_names(holding, run.spec.side.recipe.rename) for holding in holdings}


class _Comparer:
    def __init__(self, case: Case, evidence: Evidence, weights: Weights) -> None:
        self._case, self._weights = case, weights
        self._again = [_saved(sample.run) for sample in case.samples if sample.kind != "ties"]
        self._drift = 1.0 if evidence.limits.drift is None else float(evidence.limits.drift.max())
        self._same_split = split_alike(case) and case.level != "approximate"
        buffers = [name for run in case.sides.values() for name in changed_buffers(run)]
        self._own_to_a_rank = () if self._same_split else tuple(f".{name}" for name in buffers)
        self.compared = 0
        self.findings: list[str] = []
        self.unproven: list[str] = []

    def _repeats(self, name: str) -> Iterator[Holding]:
        return (saved[name] for saved in self._again if name in saved)

    def _noise(self, ours: Holding, key: str) -> float:
        repeats = (again for again in self._repeats(ours.name) if again.tensors.get(key) == ours.tensors[key])
        return max((distance(ours.sketches[key], again.sketches[key]) for again in repeats), default=0.0)

    def _state_limit(self, ours: Holding, key: str, typical: float) -> float:
        """`typical` is the length of its like in the file. A tensor far below that may hold only rounding."""
        noise = _STATE_MARGIN * self._case.margin * self._drift * self._noise(ours, key)
        return noise + min(1e4 * self._case.unit, 0.25) * length(ours.sketches[key]) + _FAINT * typical

    def _compare_tensors(self, ours: Holding, theirs: Holding, keys: list[str]) -> None:
        lengths: dict[str, list[float]] = {}
        for key, sketch in ours.sketches.items():
            lengths.setdefault(key.rpartition(".")[2], []).append(length(sketch))
        wrong, differing = [], []
        for key in keys:
            tensor, sketches = ours.tensors[key], (ours.sketches[key], theirs.sketches[key])
            error, size = distance(*sketches), length(sketches[0]) or length(sketches[1]) or 1.0
            limit = self._weights.limit(tensor, theirs.tensors[key], size, self._noise(ours, key))
            if error <= limit:
                continue
            is_judged = self._weights.has_shape(tensor) and not f".{key}".endswith(self._own_to_a_rank)
            if not (is_judged and any(self._weights.resemble([(tensor, sketch)]) for sketch in sketches)):
                limit = self._state_limit(ours, key, statistics.median(lengths[key.rpartition(".")[2]]))
                # An optimizer numbers its tensors, and the sides may give them to it in another order.
                alike = (theirs.sketches[other] for other, found in theirs.tensors.items() if found == tensor)
                if error <= limit or (
                    re.search(r"\bstate\.\d", key) and any(distance(sketches[0], one) <= limit for one in alike)
                ):
                    continue
                is_judged = is_judged and self._same_split
            if is_judged:
                wrong.append(
                    f"{key} in {ours.name} is off by {percent(error / size)}, where {percent(limit / size)} is allowed"
                )
            else:
                differing.append(key)
        self.compared += len(keys) - len(differing)
        self.findings += [f"the saved tensor {first} ({len(wrong)} of {len(keys)} differ)" for first in wrong[:1]]
        self.unproven += [f"{some(differing)} in {ours.name} (not the same on both sides)"] if differing else []

    def _compare_numbers(self, ours: Holding, theirs: Holding) -> None:
        differing = []
        for key in ours.numbers.keys() & theirs.numbers.keys() if self._case.level != "approximate" else ():
            value = ours.numbers[key]
            noise = max((abs(again.numbers.get(key, value) - value) for again in self._repeats(ours.name)), default=0.0)
            limit = self._case.margin * noise + min(1e4 * self._case.unit, 0.05) * abs(value)
            if abs(theirs.numbers[key] - value) > limit and not _COSTS.search(key):
                differing.append(key)
        if differing:
            first = min(differing)
            values = f"{theirs.numbers[first]:.4g} against the baseline's {ours.numbers[first]:.4g}"
            self.unproven.append(f"{some(sorted(differing))} in {ours.name} ({values})")

    def compare(self, ours: Holding, theirs: Holding) -> None:
        if ours.unreadable or theirs.unreadable:
            self.unproven += [] if ours.digest == theirs.digest else [f"{ours.name} (not readable)"]
            return
        shapes = [{key: tensor.shape for key, tensor in side.tensors.items()} for side in (ours, theirs)]
        matched = [key for key, shape in shapes[0].items() if shapes[1].get(key) == shape]
        self._compare_tensors(ours, theirs, matched)
        if unmatched := sorted((shapes[0].keys() | shapes[1].keys()) - set(matched)):
            self.unproven.append(f"{some(unmatched)} in {ours.name} (no match in name and shape)")
        self._compare_numbers(ours, theirs)


def _saved_by_one(side: str, run: Run, own: dict[str, Holding], other: dict[str, Holding]) -> Iterator[str]:
    """What a side saves in order to resume is for the check of its checkpoint."""
    alone = [name for name, holding in own.items() if name not in other and (holding.tensors or holding.unreadable)]
    if alone and not has_resumed(run):
        yield f"{some(alone)} (saved only by the {side})"


def check_saved_files(case: Case, evidence: Evidence, weights: Weights) -> Check | None:
    ours, theirs = _saved(case.baseline), _saved(case.candidate)
    if not (ours or theirs):
        return None
    comparer, shared = _Comparer(case, evidence, weights), [name for name in ours if name in theirs]
    for name in shared:
        comparer.compare(ours[name], theirs[name])
    if findings := comparer.findings:
        advice = "training agrees, so look at what the script does between a step and saving"
        return Check("saved_files", "fail", findings[0], findings=(*findings[:3], advice))
    unproven = comparer.unproven[:3]
    unproven += [f"parts of {plural(len(comparer.unproven) - 3, 'more saved file')}"] if comparer.unproven[3:] else []
    unproven += _saved_by_one("baseline", case.baseline, ours, theirs)
    unproven += _saved_by_one("candidate", case.candidate, theirs, ours)
    if comparer.compared:
        where = some([name for name in shared if ours[name].tensors])
        return Check(
            "saved_files", "pass", f"{plural(comparer.compared, 'tensor')} agree, in {where}", unproven=tuple(unproven)
        )
    return Check("saved_files", "not_checked", unproven[0], unproven=tuple(unproven)) if unproven else None
