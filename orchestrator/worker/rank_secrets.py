"""Teaches the filter what a script knows and the launcher does not: the secrets in its files of settings."""

import contextlib
import json
from itertools import islice
from pathlib import Path

from orchestrator.record import opened
from orchestrator.record.spec import RecordedSpec
from orchestrator.secrets import Secrets

_MOST = 2000  # names in a folder that are looked at


class RankSecrets(Secrets):
    def __init__(self, spec: RecordedSpec, folder: Path, rank: int) -> None:
        """It starts with the files that the arguments name, and those in the script's folder and the working one."""
        super().__init__()
        self._journal, self._position = folder / opened.journal(rank), 0
        if spec.is_script:
            working = Path(spec.side.recipe.cwd or Path.cwd())
            named = [working / name for word in spec.args for name in (word, word.partition("=")[2])]
            beside = [path for home in {working, Path(spec.script).parent} for path in islice(home.glob("*"), _MOST)]
            self.learn_files(map(str, (*named, *beside)))

    def catch_up(self) -> None:
        """Adds the files that the rank has opened since. Each is in its journal before it can have been read."""
        super().catch_up()
        with contextlib.suppress(OSError, ValueError), self._journal.open("rb") as journal:
            journal.seek(self._position)
            whole_lines = journal.read().rpartition(b"\n")[0]
            self._position += len(whole_lines)
            self.learn_files(json.loads(line)[0] for line in whole_lines.splitlines() if line)
