"""The runs of a plan, each with its folder. Equal runs are planned once."""

import dataclasses
import functools

from orchestrator.paths import file_name
from orchestrator.plan.names import Names
from orchestrator.plan.spec import PairRuns, PlannedRun, RunSpec
from orchestrator.record import files
from orchestrator.record.spec import NoiseKind


def noise_kinds(baseline: RunSpec, *, repeat: bool, roundings: int) -> list[NoiseKind]:
    """The baseline's noise runs. Whether a script routes its tokens is not known beforehand."""
    kinds = [NoiseKind("repeat")] if repeat else []
    kinds += [NoiseKind("rounding", seed) for seed in range(1, roundings + 1)]
    if roundings and (baseline.side.is_script or baseline.model.size("num_experts")):
        kinds.append(NoiseKind("ties"))
    return kinds


def _starting_from(baseline: PlannedRun, spec: RunSpec) -> tuple[RunSpec, PlannedRun | None]:
    """The run that is given what the baseline saves for others, and the run that it must then wait for."""
    if baseline.spec.saves_weights:
        spec = dataclasses.replace(spec, saves_weights=False, weights_from=baseline.spec.identity)
    if baseline.spec.saves_batches:
        spec = dataclasses.replace(spec, saves_batches=False, batches_from=baseline.spec.identity)
    return spec, baseline if spec.follows_baseline else None


class Runs:
    def __init__(self) -> None:
        self._planned: dict[str, PlannedRun] = {}
        self._folders = Names()

    def so_far(self) -> tuple[PlannedRun, ...]:
        """Each comes after the run that it needs."""
        return tuple(self._planned.values())

    def _named(self, spec: RunSpec, name: str, suffix: str, after: PlannedRun | None = None) -> PlannedRun:
        if spec.identity in self._planned:
            return self._planned[spec.identity]
        safe = file_name(name) + suffix
        if spec.side.is_script:  # its {output_dir} may end up in a Hydra override, or in a list
            safe = safe.replace("=", "-").replace(",", "_")
        return self._add(spec, f"runs/{self._folders.unique(safe)}", after)

    def _add(self, spec: RunSpec, folder: str, after: PlannedRun | None = None) -> PlannedRun:
        if spec.identity not in self._planned:
            if earlier := spec.previous:
                after = self._add(earlier, f"{folder.partition('+to_step_')[0]}+to_step_{earlier.last_step}")
            self._planned[spec.identity] = PlannedRun(folder, spec, after)
        return self._planned[spec.identity]

    def of_pair(self, name: str, ours: RunSpec, theirs: RunSpec, noise: list[NoiseKind], suffix: str = "") -> PairRuns:
        baseline = self._named(ours, "baseline", suffix)
        theirs, after = _starting_from(baseline, theirs)
        candidate = self._named(theirs, name, suffix, after)
        plain, after = _starting_from(baseline, dataclasses.replace(ours, list_imports=False))
        noise_runs = []
        for kind in noise:
            spec = plain.in_each_segment(functools.partial(dataclasses.replace, noise=kind))
            noise_runs.append(self._add(spec, f"{baseline.folder}/{files.NOISE}/{kind.name}", after))
        return PairRuns(baseline, candidate, tuple(noise_runs))
