"""Tells installed libraries from a user's own code."""

from pathlib import Path

SITE_FOLDERS = frozenset(("site-packages", "dist-packages"))


def is_installed(path: Path) -> bool:
    return not SITE_FOLDERS.isdisjoint(path.parts)
