"""What the bridge has stood in for in this process, for the report."""

_USED: set[str] = set()


def note(what: str) -> None:
    _USED.add(what)


def used() -> list[str]:
    return sorted(_USED)
