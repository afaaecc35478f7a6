"""Sets up what watches a run's data: the facts about a script's, and the replay of batches."""

from collections.abc import Callable
from pathlib import Path

from orchestrator.record import files
from orchestrator.record.observed import DataFacts
from orchestrator.worker.controls.replay.giving import Giving
from orchestrator.worker.controls.replay.saving import Saving
from orchestrator.worker.controls.replay.shares import Share
from orchestrator.worker.controls.replay.sources import Sources
from orchestrator.worker.facts import Facts
from orchestrator.worker.loader_passes import LoaderPasses
from orchestrator.worker.observer import Observer
from orchestrator.worker.patches import loader_fetches
from orchestrator.worker.probe.content import Content


def watch_data(
    share: Share, planned_in: Path, folder: Path, facts: Facts, running_module: Callable[[], str | None]
) -> list[Observer]:
    """The observers, which must come before any other that looks at a batch."""
    spec = share.spec
    readers: list[Sources | LoaderPasses] = []
    others: list[Observer] = []
    if spec.batches == "save":
        readers.append(Saving(share, folder, running_module, facts.draws))
    elif spec.batches_folder:
        readers.append(
            Giving(share, folder, planned_in / spec.batches_folder / files.BATCHES, running_module, facts.draws)
        )
    if spec.is_script and spec.probe:
        facts.seen.data = DataFacts()
        readers.append(LoaderPasses(facts.seen.data, spec.first_step))
        others.append(Content(facts.seen.data))
    if readers:
        loader_fetches.watch([reader.from_loader for reader in readers] + [lambda *_: facts.draws.batch_fetched()])
    return [*readers, *others]
