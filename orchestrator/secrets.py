"""Keeps credentials out of everything that twinrun writes."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.record import files

HIDDEN = "<hidden>"
_NAME = re.compile(
    r"(^|_)(\w*(TOKEN|SECRETS?|PASSWORD|_PWD)|PASS(WD|PHRASE)?|PAT|CREDENTIALS?|(API)?KEY|AUTH(ORIZATION)?|WEBHOOK)($|_)",
    re.IGNORECASE,
)
_IN_URL = re.compile(r"://(?:[^/\s:@]*:|(?=\w{20}))([^/\s:@]+)@")  # a password, or a token in place of a user
_SHORTEST = 8  # a shorter value would be found in any text


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name))


class Secrets:
    """The values of variables that are named like credentials, and the passwords in any variable's URL."""

    def __init__(self, more: Iterable[Mapping[str, str]] = ()) -> None:
        self.names: dict[str, str] = {}  # by value
        for name, value in (item for variables in (os.environ, *more) for item in variables.items()):
            whole = [value.strip()] if is_secret_name(name) and not os.path.lexists(value) and value != HIDDEN else []
            self.names |= {found: name for found in (*whole, *_IN_URL.findall(value)) if len(found) >= _SHORTEST}
        self._values = sorted(self.names, key=len, reverse=True)

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            for secret in self._values:
                value = value.replace(secret, HIDDEN)
        elif isinstance(value, dict):
            return {key: self.hide(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def hide_in(self, logs: Iterable[Path]) -> None:
        for log in logs if self._values else ():
            with contextlib.suppress(OSError):
                text = log.read_bytes().decode(errors="surrogateescape")
                if (hidden := self.hide(text)) != text:
                    files.write_bytes(log, hidden.encode(errors="surrogateescape"))
