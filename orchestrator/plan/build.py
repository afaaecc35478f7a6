"""Makes one plan of all the points of a launch. Equal runs are planned once."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Iterator

from orchestrator.config.schema import Checks, EstimateCommandKeys, Level, MegatronKeys, Point, Request, changed_keys
from orchestrator.config.side import Side
from orchestrator.errors import UsageError
from orchestrator.paths import file_name
from orchestrator.plan import differences
from orchestrator.plan.cuda_shapes import cuda_impossibilities, default_seq_len
from orchestrator.plan.inputs.reader import InputReader, Inputs
from orchestrator.plan.layout import segments
from orchestrator.plan.names import Names, candidate_label, label
from orchestrator.plan.placement import Placement, Refusal
from orchestrator.plan.rules import impossibilities, needs_cuda
from orchestrator.plan.spec import Device, NoiseKind, Pair, Plan, PlannedRun, Refused, RunSpec, matters_to_script
from orchestrator.record import files

_SAME_SIDES = (
    "The two sides are the same. Choose an experiment (+experiment=cp_equivalence; `list` shows them), "
    "or set a key for one side (candidate.parallelism.cp=2)."
)


def _with_noise(spec: RunSpec, kind: NoiseKind) -> RunSpec:
    return dataclasses.replace(spec, noise=kind, previous=_with_noise(spec.previous, kind) if spec.previous else None)


def _with_seq_len(side: Side, length: int) -> Side:
    return dataclasses.replace(side, train=dataclasses.replace(side.train, seq_len=length))


def _with_strict_kernels(spec: RunSpec) -> RunSpec:
    previous = _with_strict_kernels(spec.previous) if spec.previous else None
    return dataclasses.replace(spec, strict_kernels=True, previous=previous)


def _in_pair(spec: RunSpec, differing: differences.Differences) -> RunSpec:
    """What follows for a run from the other side. A script is held to each key that differs, whichever side set it."""
    if spec.script:
        asked = sorted({*spec.script.asked, *filter(matters_to_script, differing)})
        spec = dataclasses.replace(spec, script=dataclasses.replace(spec.script, asked=asked))
    return dataclasses.replace(spec, list_imports=True) if differences.two_environments(differing) else spec


def _starting_from(baseline: PlannedRun, spec: RunSpec) -> tuple[RunSpec, PlannedRun | None]:
    if not baseline.spec.saves_weights:
        return spec, None
    return dataclasses.replace(spec, saves_weights=False, weights_from=baseline.spec.identity), baseline


def _script_notes(*specs: RunSpec) -> Iterator[str]:
    if any(spec.steps is None and not spec.takes("steps") for spec in specs):
        yield "the script decides its number of steps; train.steps=N would stop it there"
    if not all(spec.takes("output_dir") for spec in specs):
        yield "recipe.args has no {output_dir}, so whatever the script saves, all its runs save in one place"


class _Planner:
    def __init__(self, placement: Placement, reader: InputReader) -> None:
        self._placement, self._reader = placement, reader
        self.runs: dict[str, PlannedRun] = {}
        self._folders, self._pair_names = Names(), Names()

    def _spec(self, point: Point, inputs: Inputs, device: Device, *, dropout: bool) -> RunSpec:
        model = inputs.model
        if not dropout:
            model = dataclasses.replace(model, config=model.config | dict.fromkeys(model.dropout, 0.0))
        spec = None
        for side, stop_after in segments(inputs.side):
            spec = RunSpec(
                side=side,
                device=device,
                architecture=inputs.architecture,
                model=model,
                documents=inputs.documents,
                interpreter=inputs.interpreter,
                cpu_bridge=point.config.cpu_bridge and device == "cpu",
                probe=point.config.checks.probe,
                threads=point.config.launcher.threads,
                nodes=self._placement.nodes(side.parallelism.world_size, device),
                script=inputs.script,
                may_cache=not side.is_script if point.config.cache is None else point.config.cache,
                previous=spec,
                stop_after=stop_after,
            )
            for reason in itertools.chain(impossibilities(spec), cuda_impossibilities(spec)):
                raise Refusal("skipped", reason)
            for reason in needs_cuda(spec):
                raise Refusal("error" if point.config.device == "auto" else "skipped", reason)
        assert spec
        return spec

    def _run(self, spec: RunSpec, name: str, after: PlannedRun | None = None) -> PlannedRun:
        if spec.identity not in self.runs:
            safe = file_name(name)
            if spec.side.is_script:  # its {output_dir} may end up in a Hydra override, or in a list
                safe = safe.replace("=", "-").replace(",", "_")
            self._add(spec, f"runs/{self._folders.unique(safe)}", after)
        return self.runs[spec.identity]

    def _add(self, spec: RunSpec, folder: str, after: PlannedRun | None = None) -> PlannedRun:
        if spec.identity not in self.runs:
            earlier = spec.previous
            stem = folder.partition("+to_step_")[0]
            after = self._add(earlier, f"{stem}+to_step_{earlier.last_step}") if earlier else after
            self.runs[spec.identity] = PlannedRun(folder, spec, after)
        return self.runs[spec.identity]

    def _noise(self, baseline: PlannedRun, level: Level, checks: Checks) -> tuple[PlannedRun, ...]:
        """The baseline's noise runs. Whether a script routes its tokens is not known beforehand."""
        spec, kinds = baseline.spec, [NoiseKind("repeat")]
        # A built-in recipe repeats itself on a CPU. Elsewhere that must be shown at every level, as for an effect.
        needs_repeat = spec.side.is_script or spec.device == "cuda" or "effect" in checks.require
        if not checks.probe or not (level == "rounding" or needs_repeat):
            return ()
        if level == "rounding":
            kinds += [NoiseKind("rounding", seed) for seed in range(1, checks.noise.runs + 1)]
            kinds += [NoiseKind("ties")] if spec.side.is_script or spec.model.size("num_experts") else []
        spec, after = _starting_from(baseline, dataclasses.replace(spec, list_imports=False))
        return tuple(
            self._add(_with_noise(spec, kind), f"{baseline.folder}/{files.NOISE}/{kind.name}", after) for kind in kinds
        )

    def _name(self, point: Point, otherwise: str) -> str:
        return self._pair_names.unique("/".join(filter(None, (point.group, label(point.axes)))) or otherwise)

    def _pair(self, point: Point) -> Pair:
        asked = list(zip((point.baseline, point.candidate), point.stated, strict=True))
        sides = [self._reader.read(side, stated) for side, stated in asked]
        device, device_note = self._placement.choose_device(point.config.device, sides)
        notes = [device_note]
        unset = not any("train.seq_len" in stated for stated in point.stated)
        if device == "cuda" and unset and (length := default_seq_len([inputs.side for inputs in sides])):
            sides = [self._reader.read(_with_seq_len(side, length), stated) for side, stated in asked]
            notes.append(f"train.seq_len={length} on both sides, a length that context parallelism can run on CUDA")
        dropout = differences.draw_same_masks(sides[0].side, sides[1].side)
        if not dropout and (fields := sides[0].model.dropout | sides[1].model.dropout):
            if sides[0].model.dropout != sides[1].model.dropout:
                raise Refusal(
                    "skipped", "The sides differ in dropout, and cannot draw the same masks. Give both one layout."
                )
            notes.append(f"dropout is off ({', '.join(fields)}): these two sides cannot draw the same masks")
        ours, theirs = (self._spec(point, inputs, device, dropout=dropout) for inputs in sides)
        if not (differing := differences.differences(ours, theirs)):
            raise Refusal("skipped", _SAME_SIDES)
        ours, theirs = (_in_pair(spec, differing) for spec in (ours, theirs))
        if point.config.copy_weights:
            if ours.previous or theirs.previous:
                raise Refusal("skipped", "copy_weights cannot be combined with checkpoint.at.")
            ours = dataclasses.replace(ours, saves_weights=True)
        notes += dict.fromkeys(note for inputs in sides for note in inputs.notes)
        notes += _script_notes(ours, theirs)
        if reason := self._placement.misfit(ours, theirs, point.config.estimate):
            raise Refusal("error", reason)
        if unseen := differences.unprovable(differing):
            notes.append(f"twinrun cannot observe whether these took effect: {', '.join(unseen)}")
        checks = point.config.checks
        level = checks.level or differences.default_level(differing, ours.recorded, theirs.recorded)
        if device == "cuda" and level == "exact":
            ours, theirs = _with_strict_kernels(ours), _with_strict_kernels(theirs)
        name, known = self._name(point, point.case or candidate_label(differing)), point.config.known_failure
        baseline = self._run(ours, "baseline")
        theirs, after = _starting_from(baseline, theirs)
        return Pair(
            name=name,
            axes=point.axes,
            overrides=point.overrides,
            differences=differing,
            level=level,
            checks=checks,
            notes=tuple(notes),
            baseline=baseline,
            candidate=self._run(theirs, name, after),
            noise=self._noise(baseline, "rounding" if point.config.golden.dir else level, checks),
            group=point.group,
            known_failure=known if known.reason and fnmatch.fnmatchcase(label(point.axes), known.pairs) else None,
        )

    def plan(self, point: Point) -> Pair | Refused:
        needs_probe = [name for name in point.config.checks.require if name not in ("loss", "grad_norm")]
        if needs_probe and not point.config.checks.probe:
            raise UsageError(
                f"checks.probe=false cannot make the required check {needs_probe[0]}. "
                "To judge by losses alone, add 'checks.require=[loss]'."
            )
        try:
            return self._pair(point)
        except Refusal as refusal:
            return Refused(
                name=self._name(point, "pair"),
                axes=point.axes,
                verdict=refusal.verdict,
                reason=refusal.reason,
                group=point.group,
            )


def _check_known_failures(request: Request) -> None:
    labels: dict[tuple[str, str], list[str]] = {}
    for point in request.points:
        labels.setdefault((point.group, point.config.known_failure.pairs), []).append(label(point.axes))
    for (_, pattern), found in labels.items():
        if not any(fnmatch.fnmatchcase(name, pattern) for name in found):
            raise UsageError(f"known_failure.pairs={pattern} matches no point of the grid, such as {found[0]!r}.")


def build_plan(request: Request, placement: Placement, *, fetch_weights: bool) -> Plan:
    for point in request.points:
        for group in (EstimateCommandKeys, MegatronKeys):
            if keys := changed_keys(point.config.estimate, group):
                raise UsageError(f"estimate.{keys[0]} is for the `estimate` command.")
    _check_known_failures(request)
    planner = _Planner(placement, InputReader(fetch_weights=fetch_weights))
    points = tuple(planner.plan(point) for point in request.points)
    # A point of a grid may not exist. A suite's entry with no point that does would be a test lost in silence.
    tested = {"", *(point.group for point in points if isinstance(point, Pair))}
    points = tuple(
        dataclasses.replace(point, verdict="error")
        if isinstance(point, Refused) and point.group not in tested
        else point
        for point in points
    )
    if not planner.runs:
        refused = [point for point in points if isinstance(point, Refused)]
        reasons = "".join(f"\n  {point.name}: {point.reason}" for point in refused[:10])
        raise UsageError(refused[0].reason if len(refused) == 1 else f"No point of this sweep can run.{reasons}")
    return Plan(
        name=request.name,
        program=request.program,
        launcher=request.config.launcher,
        points=points,
        runs=tuple(planner.runs.values()),
    )
