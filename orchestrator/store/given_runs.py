"""Run folders that a user names. No digest covers their `spec.json`, so it is looked at before it is used."""

from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.plan.differences import described
from orchestrator.record import files
from orchestrator.record.run import BadRecord, Run


def refuse_damaged_specs(folder: Path) -> None:
    """Looks at the run's own spec, and at those of its noise runs. A loss log has none."""
    for path in (*folder.glob(files.SPEC), *folder.glob(f"{files.NOISE}/*/{files.SPEC}")):
        try:
            described(Run(folder=path.parent).settings)
        except (BadRecord, KeyError, TypeError, AttributeError):
            raise UsageError(f"{path} is damaged. Restore it, or make the run again.") from None
