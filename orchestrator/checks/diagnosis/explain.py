"""The sentences that go with a first difference: what the checks found, and what the configs suggest."""

from collections.abc import Iterator

from orchestrator.checks import zero
from orchestrator.checks.case import Case
from orchestrator.checks.diagnosis.data_order import why_other_batches
from orchestrator.checks.diagnosis.stages import stage_findings
from orchestrator.checks.diagnosis.weight_types import other_types
from orchestrator.checks.evidence import Evidence
from orchestrator.checks.finding import Check, Divergence, Explanation
from orchestrator.checks.restarts import first_cause, resumed_alone
from orchestrator.checks.scripts import batches_have_one_size, outputs_were_seen
from orchestrator.record.spec import RecordedSpec

_WORDS = {"forward": "the forward pass", "grad_norm": "the gradient norm", "clipping": "clipping"}


def _causes_in_configs(quantity: str, baseline: RecordedSpec, candidate: RecordedSpec) -> Iterator[str]:
    ours, theirs = baseline.side, candidate.side
    if quantity == "forward" and max(ours.parallelism.cp, theirs.parallelism.cp) > 1:
        drops_mask = "context parallelism drops the attention mask"
        if theirs.data.padding == "left":
            yield f"{drops_mask}, so with data.padding=left real tokens attend to the padding before them"
        if theirs.data.packing:
            yield f"{drops_mask}, so with data.packing=true the documents in a row attend to each other"
    if quantity == "gradient" and ours.train.activation_checkpointing != theirs.train.activation_checkpointing:
        dropout = [key for key, value in candidate.model.config.items() if "drop" in key and value]
        cause = f"draws new dropout masks ({', '.join(dropout)})" if dropout else "differs from the first"
        yield f"the forward pass agrees, so the one that activation checkpointing recomputes {cause}"
    sharded_fsdp1 = theirs.fsdp.version == 1 and theirs.fsdp.state_dict_type == "sharded"
    if quantity == "checkpoint" and sharded_fsdp1 and theirs.recipe.name == "trainer":
        yield (
            "accelerate loads a sharded FSDP1 checkpoint into a fresh optimizer's state dict, which is empty; "
            "fsdp.state_dict_type=full is not affected"
        )
    plain_trainer = theirs.recipe.name == "trainer" and not (theirs.fsdp.version or theirs.parallelism.zero)
    if quantity == "checkpoint" and plain_trainer and not theirs.recipe.path:
        yield (
            "the Trainer saves some models' weights under other names or in other shapes, and does not convert them "
            "back when it resumes, so they keep their initial values"
        )


def _causes_in_scripts(quantity: str, case: Case) -> Iterator[str]:
    if not (case.has_script and quantity == "forward"):
        return
    ours, theirs = case.baseline.first_rank, case.candidate.first_rank
    if ours.batch_norm and ours.micro_batch != theirs.micro_batch:
        yield f"{ours.batch_norm} normalises over each micro-batch, and those differ in size"
    for (side, run), other in zip(case.sides.items(), (theirs, ours), strict=True):
        if run.first_rank.random_draws and not other.random_draws:
            yield f"only the {side} draws random numbers, first in {run.first_random_draw}"


def _after_resuming(first: Divergence, case: Case) -> Iterator[str]:
    resumed = resumed_alone(case.baseline, case.candidate, before=first.step)
    if not (resumed and case.has_script) or first.quantity == "checkpoint":
        return
    side, step = resumed
    yield f"the runs agree until the {side} resumes, after step {step}"
    draws = any(run.first_rank.random_draws for run in case.sides.values())
    if first.quantity == "forward" and draws:
        yield "the forward pass draws random numbers, so the checkpoint must hold the generators' state"
    if first.quantity == "update":
        yield "look at what else the checkpoint must hold, such as the state of the learning rate's schedule"


def _is_split_further(case: Case) -> bool:
    ours, theirs = (run.spec.side.parallelism.data_ranks for run in (case.baseline, case.candidate))
    return theirs != ours


def _advice(first: Divergence, case: Case, checks: list[Check]) -> Iterator[str]:
    quantity = first.quantity
    if quantity == "loss" and outputs_were_seen(checks):
        yield "the model's outputs agree, so look at how the loss is normalised and how the labels are aligned"
    if quantity == "batch" and batches_have_one_size(checks):
        yield from why_other_batches(case.baseline, case.candidate, first.step)
    if not case.has_script:
        return
    for check in checks:
        if "off_by_a_count" in check.patterns and quantity == "gradient":
            yield f"the factor is in the loss already: {check.summary.partition(': ')[2]}"
    if any("repacked" in check.patterns for check in checks) and quantity in ("forward", "loss", "gradient"):
        yield (
            "the same tokens are packed into other rows, so look at whether attention crosses from one document to "
            "the next, and whether positions and labels begin again with each"
        )
    if [check.name for check in checks if check.divergence] == ["loss"] and case.candidate.logged:
        own_share = ": it may be one rank's own loss" if case.has_several_ranks else ""
        yield f"the gradients agree, so look at what the script logs{own_share}"
    if quantity == "weights":
        where = "on every rank" if case.has_several_ranks else "on both sides"
        yield f"seed the script alike {where}, or give the candidate the baseline's weights with copy_weights=true"
    other_size = any(check.name == "batch" and check.divergence and not check.patterns for check in checks)
    if quantity == "batch" and other_size and _is_split_further(case) and not case.candidate.spec.takes("micro_batch"):
        yield "if the script takes a batch size for each rank, give it {micro_batch} in recipe.args"


def _findings(first: Divergence, checks: list[Check]) -> Iterator[str]:
    # A wrong loss is best explained by what it does to the gradients.
    related = ("loss", "gradient") if first.quantity == "loss" else (first.quantity,)
    for quantity in related:
        for check in checks:
            if check.divergence and (check.divergence.step, check.divergence.quantity) == (first.step, quantity):
                yield from check.findings


def _starts_apart(checks: list[Check]) -> bool:
    return any(check.name == "weights" and check.verdict != "pass" for check in checks)


def first_difference(first: Divergence, finding: str) -> str:
    where = _WORDS.get(first.quantity, f"the {first.quantity}")
    return f"The runs first differ at step {first.step}, in {where}: {finding}."


def explain(case: Case, evidence: Evidence | None, first: Divergence, checks: list[Check]) -> Explanation:
    first = first_cause(first, checks)
    findings, quantity = list(_findings(first, checks)), first.quantity
    guesses: tuple[str, ...] = (
        *_causes_in_configs(quantity, case.baseline.spec, case.candidate.spec),
        *_causes_in_scripts(quantity, case),
        *zero.likely_causes(quantity, case.baseline, case.candidate),
    )
    if evidence and quantity in ("weights", "forward", "update") and not _starts_apart(checks):
        guesses = (*filter(None, [other_types(evidence.comparison.ours, evidence.comparison.theirs)]), *guesses)
    causes = tuple(f"likely cause: {guess}" for guess in guesses)
    diagnosis = (*findings, *causes, *_after_resuming(first, case), *_advice(first, case, checks))
    if evidence:
        diagnosis += tuple(stage_findings(case, evidence, first))
    return Explanation(first_difference(first, findings[0]), first, diagnosis, causes)
