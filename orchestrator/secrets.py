"""Keeps credentials out of everything that twinrun writes. Ranks import it too."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

HIDDEN = "<hidden>"
ARGUMENT_VARIABLES = "TWINRUN_SECRET_ARGUMENT_"
URL_PASSWORD = re.compile(r"://(?:[^/\s:@]*:|(?=\w{20}))([^/\s:@]+)@")  # or a token in place of a user
SHORTEST = 8  # a shorter value would be found in any text
_NAME = re.compile(
    r"(^|_)(\w*(TOKEN|SECRETS?|PASSWORD|_PWD)|PASS(WD|PHRASE)?|PAT|CREDENTIALS?|(API)?KEY|AUTH(ORIZATION)?|WEBHOOK)($|_)",
    re.IGNORECASE,
)
_CHUNK = 2**20


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name))


def argument_variable(number: int) -> str:
    """The variable that holds what the `number`th `<hidden>` in a script's arguments stands for."""
    return f"{ARGUMENT_VARIABLES}{number}"


def _secrets_in(name: str, value: str) -> list[str]:
    found = URL_PASSWORD.findall(value)
    if is_secret_name(name) and not os.path.lexists(value):
        found.append(value.strip())
    return [secret for secret in found if len(secret) >= SHORTEST and secret != HIDDEN]


def _spellings(secret: str) -> set[str]:
    """The secret as it is, and as an error message or a dump of settings would escape it."""
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]}


class StreamMask:
    """Hides secrets in bytes that come piece by piece, wherever the pieces are cut."""

    def __init__(self, secrets: list[str]) -> None:
        """`secrets` come longest first."""
        self._secrets = [os.fsencode(secret) for secret in secrets]
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)))
        self._held = b""
        self.found = False

    def _undecided_from(self, text: bytes) -> int:
        """Where an ending of the text starts that the next piece could make into a secret."""
        for start in range(max(0, len(text) - len(self._secrets[0])), len(text)):
            ending = text[start:]
            if any(secret.startswith(ending) and secret != ending for secret in self._secrets):
                return start
        return len(text)

    def feed(self, piece: bytes) -> bytes:
        """Returns what can be shown by now. An empty piece ends the stream."""
        if not self._secrets:
            return piece
        text = self._held + piece
        end = self._undecided_from(text) if piece else len(text)
        shown, position = [], 0
        if any(secret in text for secret in self._secrets):  # much faster than the pattern
            for match in self._pattern.finditer(text):
                if match.start() >= end:
                    break
                shown += [text[position : match.start()], HIDDEN.encode()]
                position, self.found = match.end(), True
        self._held = text[max(position, end) :]
        return b"".join([*shown, text[position:end]])


class Secrets:
    """The values of variables that are named like credentials, and the passwords in any variable's URL."""

    def __init__(self, more: Iterable[Mapping[str, str]] = ()) -> None:
        self.names: dict[str, str] = {}  # by value
        for variables in (os.environ, *more):
            for name, value in variables.items():
                self.names |= dict.fromkeys(_secrets_in(name, value), name)
        spellings = {spelling for secret in self.names for spelling in _spellings(secret)}
        self._values = sorted(spellings, key=len, reverse=True)

    def hide(self, value: Any) -> Any:
        """The text, or the JSON-like value, with `<hidden>` for each secret. Cut a text only after this."""
        if isinstance(value, str):
            for secret in self._values:
                value = value.replace(secret, HIDDEN)
        elif isinstance(value, dict):
            return {key: self.hide(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def stream(self) -> StreamMask:
        return StreamMask(self._values)

    def tail(self, path: Path, size: int = 65536) -> str:
        """About the last `size` bytes of a log, with no part of a secret. Empty if it cannot be read."""
        margin = max((len(os.fsencode(secret)) for secret in self._values), default=0)
        try:
            with path.open("rb") as file:
                start = file.seek(max(0, path.stat().st_size - size - margin))
                content = file.read()
        except OSError:
            return ""
        mask = self.stream()
        hidden = mask.feed(content) + mask.feed(b"")
        # The first bytes that were read may be the end of a secret that began before them.
        return hidden[margin if start else 0 :].decode(errors="replace")

    def _hide_in_file(self, log: Path) -> None:
        mask, copy = self.stream(), log.with_name(f".{log.name}.{os.getpid()}")
        try:
            with log.open("rb") as source, copy.open("wb") as target:
                while piece := source.read(_CHUNK):
                    target.write(mask.feed(piece))
                target.write(mask.feed(b""))
            if mask.found:
                copy.replace(log)
        finally:
            copy.unlink(missing_ok=True)

    def hide_in(self, logs: Iterable[Path]) -> None:
        """Rewrites the logs that hold a secret, with flat memory."""
        if not self._values:
            return
        for log in list(logs):
            with contextlib.suppress(OSError):
                self._hide_in_file(log)
